"""remedy.json: the remedy that an audit chose, with any bias that it measured."""

from typing import Literal

from pydantic import BaseModel

from sio.storage import StoredFile

RemedyName = Literal["check", "vote"]
"""The remedies that start from the order given, so that an audit's records are enough to replay them."""
LiveRemedyName = Literal["canonical", RemedyName]
RankedPlacement = Literal["best_last", "best_at_ends", "top_3"]
"""The placements that an audit compares. They take the order given as a ranking, with the best first."""
Placement = Literal["canonical", RankedPlacement]


class Calibration(BaseModel, allow_inf_nan=False):
    """A measured bias, as what to add to log-probs to take it out. It applies to each row alone."""

    label_shifts: list[dict[str, float]] = []
    """For each variant, the shift of each label."""
    positions: list[str] = []
    """Where an answer names a position, the positions' labels."""
    position_shifts: dict[int, list[float]] = {}
    """For each length of list, the shift of each position."""


class SavedRemedy(StoredFile):
    name: RemedyName
    variants: int
    placement: RankedPlacement | None = None
    """Where the passages are put, in the one prompt that is asked."""
    calibration: Calibration | None = None
    model: str
    """The model that was audited. Its bias is no other model's."""
    labels: tuple[str, ...] | None = None
    prompt: str
    """A digest of the labels and of the wording that was audited."""

    # The rest tell `sio serve` and `sio.wrap`, which see only requests, what the audit knew from its task.
    list: str | None = None
    """The list that was reordered: its name, or a regular expression for one item."""
    answer: str | None = None
    """The kind of answer."""
    uses_probabilities: bool = False
    """Whether the audit had the labels' probabilities, so that its vote was by their mean."""
    orders: tuple[tuple[int, ...], ...] | None = None
    """Each variant's order, if all rows shared it. That variant's label bias is then this order's alone."""
    demonstrations: tuple[str, ...] | None = None
    """The inputs of the demonstrations that all rows shared, in the order given."""
