"""Answers every row of a file, and ranks the rows by doubt. `job` asks, and `answering` makes the output."""
