"""Reads a log of requests as the questions of a task."""
