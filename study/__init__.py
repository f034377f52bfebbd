"""Which recipe is best: every arm at equal compute, tuned alike, and compared on the same test questions."""
