"""This package turns tables into questions: it works out which column is what, and words each row."""
