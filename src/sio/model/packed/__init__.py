"""Runs many sequences as one packed row, so that a prefix which they share is computed only once.

The variants of a question share their opening, and all responses to a variant share its whole prompt. An
ordinary batch would compute those tokens again in every row. Read the modules in this order:

- `prefix_tree` lays the sequences out in one row, and `tree_mask` says which tokens may attend to which.
- `attention` plugs that mask into a transformers model. `blocks`, `cpu_attention` and `flex` compute it.
- `backbone` runs the model on such a row, and `prefix_cache` keeps prompts for several rows to continue.
- `scoring` teacher-forces responses, and `decoding` is the attention used while sampling, over a
  `decoding_grid`.

Shapes in docstrings use T for tokens, H for the hidden size, V for the vocabulary and N for variants.
Attention has `kv heads` key-value heads, each of which serves a `group` of query heads.
"""
