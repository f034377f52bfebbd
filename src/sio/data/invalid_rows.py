"""This module decides what becomes of rows that cannot be used.

A few of them never end a job: they are left out and named. Many mean that the data is being misread.
"""

from collections.abc import Sequence

from sio.support.errors import UserError

_TOLERATED_PERCENT = 5
_TOLERATED_IN_SMALL_FILE = 2
_MAX_PERCENT_OF_SMALL_FILE = 20


def are_few(count: int, total: int) -> bool:
    """Whether `count` rows of `total` are few enough to leave out."""
    if 100 * count <= _TOLERATED_PERCENT * total:
        return True
    return count <= _TOLERATED_IN_SMALL_FILE and 100 * count <= _MAX_PERCENT_OF_SMALL_FILE * total


def leave_out(errors: Sequence[str], total: int) -> list[str]:
    """Returns the warning, if any, for the rows left out of `total`. Raises `UserError` if they are many.

    Each error is a sentence that names its row.
    """
    if not errors:
        return []
    if not are_few(len(errors), total):
        raise UserError(f"{errors[0]} Rows that cannot be used: {len(errors)} of {total}.")
    return [f"Rows that cannot be used were left out: {len(errors)} of {total}. {first_few(errors, ' ')}"]


def first_few(texts: Sequence[str], separator: str = "; ", most: int = 5) -> str:
    """Joins the first `most` texts for a message, and counts the rest."""
    shown = separator.join(texts[:most])
    return f"{shown} (and {len(texts) - most} more)" if len(texts) > most else shown
