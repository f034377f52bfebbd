"""The study measures each recipe beside its alternatives, and gives the figures in docs/results.md.

`plan.toml` lists the comparisons. Each arm of a comparison is a job, which trains and evaluates through sio's
public functions. `results.jsonl` holds the finished jobs' scores, and `tables.md` is written from them.
"""
