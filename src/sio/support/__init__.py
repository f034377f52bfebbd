"""This package holds what any other may need: errors, seeds, settings, files, progress and processes."""
