"""This module derives digests and random seeds from values.

A draw is seeded by what it is for, such as a question's key, so it never depends on what was drawn before it.
Stored folders hold these digests, so the way they are computed must not change.
"""

import hashlib
import json
import random


def digest(*parts: object) -> str:
    """Returns 16 hexadecimal digits that identify `parts`, which JSON must be able to hold."""
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).hexdigest()


def seed_of(*parts: object) -> int:
    """Returns a seed that fits a signed 64-bit integer."""
    return int(digest(*parts), 16) >> 1


def rng_of(*parts: object) -> random.Random:
    return random.Random(seed_of(*parts))
