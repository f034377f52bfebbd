"""Reads what `sio serve` and `sio.wrap` were told to do: a remedy's name or file, and its options."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast, get_args

from pydantic import Field

from sio.answers.kinds import ANSWER_KINDS
from sio.inference.remedies import Remedy
from sio.logs import choose_list
from sio.storage.remedy import LiveRemedyName, Placement, SavedRemedy
from sio.support.errors import UserError
from sio.support.files import user_path
from sio.support.settings import Settings

MAX_VARIANTS = 16

_DEFAULT_VARIANTS = {"canonical": 1, "check": 2, "vote": 4}


class _LiveBounds(Settings):
    variants: int | None = Field(None, ge=1, le=MAX_VARIANTS)
    confidence: float | None = Field(None, gt=0, le=1)


@dataclass(frozen=True)
class LiveSettings:
    remedy: Remedy
    variants: int
    """The most orders that one request is asked in."""
    which_list: str | None = None
    answer_kind: str | None = None
    saved: SavedRemedy | None = None
    min_wait_seconds: float = 10
    """How long the rest may take after the first reply, unless that reply's own time calls for longer."""

    @property
    def placement(self) -> Placement | None:
        if self.remedy.name == "canonical":
            return "canonical"
        return self.saved.placement if self.saved else None

    @property
    def needs_log_probs(self) -> bool:
        was_audited_with_them = self.saved is not None and self.saved.uses_probabilities
        return bool(self.remedy.calibration or self.remedy.confidence or was_audited_with_them)


def read_settings(
    remedy: str | Path,
    variants: int | None = None,
    confidence: float | None = None,
    which_list: str | None = None,
    answer_kind: str | None = None,
) -> LiveSettings:
    """Checks the options before any request is served. Those that are given replace a remedy file's."""
    saved = None if remedy in get_args(LiveRemedyName) else _read_saved(remedy)
    name = saved.name if saved else cast(LiveRemedyName, remedy)
    if saved:
        variants = saved.variants if variants is None else variants
        which_list = which_list or saved.list
        answer_kind = answer_kind or saved.answer
        _check_bias_applies(saved, variants, remedy)
    _LiveBounds.of(variants=variants, confidence=confidence)

    if confidence is not None and name != "vote":
        raise UserError(f"--confidence says when a vote stops, and the remedy is {name}. Leave it out.")
    if name == "canonical" and variants not in (None, 1):
        raise UserError("The remedy canonical asks one order. Leave --variants out.")
    if saved and saved.placement and variants != 1:
        raise UserError(f"{remedy} holds a placement, which asks one order. Leave --variants out.")
    if answer_kind is not None and answer_kind not in ANSWER_KINDS:
        raise UserError(f"For live requests, --answer is one of {', '.join(ANSWER_KINDS)}.")
    choose_list({}, which_list)  # refuses an expression that does not compile

    chosen = Remedy(name, saved.calibration if saved else None, confidence)
    return LiveSettings(chosen, variants or _DEFAULT_VARIANTS[name], which_list, answer_kind, saved)


def _read_saved(remedy: str | Path) -> SavedRemedy:
    if not user_path(remedy).is_file():
        names = ", ".join(get_args(LiveRemedyName))
        raise UserError(f"--remedy is {names} or an audit's remedy.json, not '{remedy}'.")
    return SavedRemedy.read(user_path(remedy))


def _check_bias_applies(saved: SavedRemedy, variants: int, path: str | Path) -> None:
    """A label bias is measured for each variant, so it is of use only with that variant's order."""
    measured = len(saved.calibration.label_shifts) if saved.calibration else 0
    if 0 < measured < variants:
        raise UserError(
            f"{path} holds the bias of {measured} orders, so --variants may be {measured} at most."
        )
    if measured and variants > 1 and saved.list is None:
        raise UserError(
            f"{path} holds the bias of several orders, and does not say of which list. "
            "Audit with one kind of --noise, or pass --variants 1."
        )
