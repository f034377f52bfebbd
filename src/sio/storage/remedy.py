"""remedy.json: the remedy that an audit chose, with any bias that it measured."""

from typing import Literal

from pydantic import BaseModel

from sio.storage import StoredFile

RemedyName = Literal["check", "vote"]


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
    calibration: Calibration | None = None
    model: str
    """The model that was audited. Its bias is no other model's."""
    labels: tuple[str, ...] | None = None
    prompt: str
    """A digest of the labels and of the wording that was audited."""
