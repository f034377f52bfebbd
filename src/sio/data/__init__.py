"""This package reads users' files into tables, and turns the rows of those tables into questions."""
