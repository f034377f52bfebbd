"""Self-Inconsistency Optimization. Start reading at `loop.py`."""
