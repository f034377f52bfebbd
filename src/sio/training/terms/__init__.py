"""The objective: a weighted sum of terms, which a recipe writes as one flat table."""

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
    terms: tuple[Term, ...] = ()

    def __getitem__(self, kind: type[T]) -> T:
        return next(term for term in self.terms if isinstance(term, kind))

    def needs(self, need: Need) -> bool:
        return any(need in term.needs for term in self.terms if term.on)

    def total(self, readings: Mapping[str, Any]) -> Any:
        """The weighted sum of those terms that are present."""
        return sum(term.weight * readings[term.name] for term in self.terms if term.name in readings)

    @model_validator(mode="before")
    @classmethod
    def _from_flat(cls, keys: Any) -> Any:
        if not isinstance(keys, Mapping):
            return keys
        left = dict(keys)
        terms = [
            kind.model_validate({k: left.pop(k) for k in kind.recipe_keys() if k in left}) for kind in TERMS
        ]
        if "terms" in left:
            raise ValueError("name each term's own key, such as si")
        return {"terms": terms, **left}

    @model_serializer
    def _flat(self) -> dict[str, Any]:
        return {key: value for term in self.terms for key, value in term.model_dump(by_alias=True).items()}

    @classmethod
    def _keys(cls) -> list[str]:
        return [key for kind in TERMS for key in kind.recipe_keys()]
