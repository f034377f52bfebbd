"""Everything that touches a local model: loading it, tokenising for it, adapting it and running it.

Start with `policy.py`, which ties the parts together. `packed/` runs many sequences at once, and computes
each prefix that they share only once.
"""
