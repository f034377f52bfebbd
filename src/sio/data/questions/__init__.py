"""From tables to questions: which column is what, the wording, and the gold answer."""
