"""Records, splits, prompts, variants and answers. Nothing here imports torch."""
