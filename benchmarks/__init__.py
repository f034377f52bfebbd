"""sio beside its peers, on the same model, dtype and work. docs/performance.md has the figures."""
