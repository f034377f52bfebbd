"""Turns the requests of each API and tracing tool into chat completion bodies."""
