"""This package turns results into what people read: reports, their tables and plots, and model cards."""
