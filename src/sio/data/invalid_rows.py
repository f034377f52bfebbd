"""One odd row never ends a job. Many mean that the data is misread."""

from collections.abc import Sequence

from sio.support.errors import UserError


def are_few(odd: int, total: int) -> bool:
    return odd <= max(2, total // 20) and 5 * odd <= total


def leave_out(problems: Sequence[str], total: int) -> list[str]:
    """The warning for the rows left out of `total`, or an error if they are many. Each problem is a
    sentence that names its row."""
    if not are_few(len(problems), total):
        raise UserError(f"{problems[0]} Rows that cannot be used: {len(problems)} of {total}.")
    return [f"Odd rows were left out: {len(problems)} of {total}. {first_few(problems, ' ')}"] * bool(
        problems
    )


def first_few(texts: Sequence[str], separator: str = "; ", most: int = 5) -> str:
    return separator.join(texts[:most]) + (f" (and {len(texts) - most} more)" if len(texts) > most else "")
