"""Kept here, and not in the package's metadata, so that sio runs from a clone that is not installed."""

VERSION = "0.1.0"
