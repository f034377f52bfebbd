"""The objective is a weighted sum of terms, which a recipe writes as one flat table.

To add a term, write a `Term` in a file of its own and list it in `TERMS`.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import model_serializer, model_validator

from sio.support.settings import Settings
from sio.training.terms.answers import FineTuning, Gspo
from sio.training.terms.calibrated import CalibratedDi
from sio.training.terms.consistency import DistributionalInconsistency, SelfInconsistency
from sio.training.terms.custom import CustomLoss
from sio.training.terms.focus import Focus
from sio.training.terms.hidden import HiddenSi
from sio.training.terms.penalties import OffLabel, ValueL2
from sio.training.terms.term import Need, Term

TERMS: tuple[type[Term], ...] = (
    Gspo,
    FineTuning,
    DistributionalInconsistency,
    SelfInconsistency,
    ValueL2,
    OffLabel,
    CalibratedDi,
    CustomLoss,
    Focus,
    HiddenSi,
)

T = TypeVar("T", bound=Term)


class Objective(Settings):
    """One of each term, looked up by its class: `objective[Gspo].clip_low`."""

    terms: tuple[Term, ...] = ()

    def __getitem__(self, kind: type[T]) -> T:
        return next(term for term in self.terms if isinstance(term, kind))

    def needs(self, need: Need) -> bool:
        return any(need in term.needs for term in self.terms if term.on)

    def total(self, losses: Mapping[str, Any]) -> Any:
        """The weighted sum of those terms that `losses` holds."""
        return sum(term.weight * losses[term.name] for term in self.terms if term.name in losses)

    @model_validator(mode="before")
    @classmethod
    def _from_flat_table(cls, table: Any) -> Any:
        if not isinstance(table, Mapping):
            return table
        if "terms" in table:
            raise ValueError("name each term's own key, such as si")
        unclaimed = dict(table)
        terms = []
        for kind in TERMS:
            fields = {key: unclaimed.pop(key) for key in kind.recipe_keys() if key in unclaimed}
            terms.append(kind.model_validate(fields))
        return {"terms": terms, **unclaimed}

    @model_serializer
    def _to_flat_table(self) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for term in self.terms:
            table |= term.model_dump(by_alias=True)
        return table

    @classmethod
    def _dotted_keys(cls) -> list[str]:
        return [key for kind in TERMS for key in kind.recipe_keys()]
