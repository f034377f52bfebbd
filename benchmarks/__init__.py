"""The benchmarks run sio beside its peers, with the same model, dtype and work.

docs/performance.md has the figures.
"""
