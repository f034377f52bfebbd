"""This package trains a model by Self-Inconsistency Optimization. Start reading at `job.py` and `loop.py`."""
