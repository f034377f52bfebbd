"""Pages, plots, tables and model cards, from stored results."""
