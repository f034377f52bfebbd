"""What a caller may give as a model. Telling which it is imports no torch."""

from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from sio.support.errors import UserError

if TYPE_CHECKING:
    from torch import nn

Model: TypeAlias = "str | Path | nn.Module"


def name_of(model: Model, tokenizer: object, **for_names: object) -> str | Path | None:
    """None for a loaded model. `for_names` are the keywords that cannot go with one."""
    if isinstance(model, str | Path):
        if tokenizer is not None:
            raise UserError("`tokenizer` goes with a loaded model. A named one brings its own.")
        return model
    if asked := [name for name, value in for_names.items() if value is not None]:
        raise UserError(f"`{asked[0]}` goes with a model's name, and not with a loaded model.")
    return None
