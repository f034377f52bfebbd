"""Questions, and the variants of their prompts that a model is given."""
