"""Randomness that depends on what is drawn, never on what was drawn before."""

import hashlib
import json
import random


def digest(*parts: object) -> str:
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).hexdigest()


def seed_of(*parts: object) -> int:
    """A seed that fits a signed 64-bit integer."""
    return int(digest(*parts), 16) >> 1


def rng_of(*parts: object) -> random.Random:
    return random.Random(seed_of(*parts))
