"""From questions to variants."""
