"""Rows given from Python. A task holds only a name made from their content, so it stays plain text that can
be stored and compared, and a run keeps a copy under that name."""

import gzip
import json
import re
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from sio.support.errors import UserError
from sio.support.files import MAX_BYTES, write_bytes

_FOLDER = "rows"
_packed: dict[str, bytes] = {}
_runs: dict[Path, None] = {}


class Split(NamedTuple):
    rows: list[Any]
    label_names: Mapping[str, Sequence[str]]


def is_in_memory(name: str | None) -> bool:
    return bool(name and re.fullmatch(r"rows:[0-9a-f]{16}", name))


def name_of(rows: Any) -> str:
    """For a list of dicts, a DataFrame, a Dataset, or a mapping from `train` and `test` to any of those."""
    named = isinstance(rows, Mapping) and "train" in rows
    splits = {name: _split(own) for name, own in (rows if named else {"train": rows}).items()}
    try:
        text = json.dumps(splits, default=_plain).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"its cells must be text, numbers, lists or dicts ({error})") from None
    if len(text) > MAX_BYTES:
        raise ValueError(f"the rows are over the limit of {MAX_BYTES >> 20} MiB. Use a sample of them")
    if (name := _name(text)) not in _packed:
        _packed[name] = gzip.compress(text, 1, mtime=0)
    return name


def read_in_memory(name: str) -> dict[str, Split]:
    return {split: Split(*own) for split, own in json.loads(_text(name)).items()}


def keep_in(run: Path, names: Iterable[str | None]) -> None:
    for name in filter(None, filter(is_in_memory, names)):
        write_bytes(_file(run, name), _packed.get(name) or gzip.compress(_text(name), 1, mtime=0))


def look_in(run: Path) -> None:
    """Its rows can be read from now on."""
    _runs[run.resolve()] = None


def _text(name: str) -> bytes:
    if name in _packed:
        return gzip.decompress(_packed[name])
    for run in _runs:
        with suppress(OSError, EOFError, zlib.error), gzip.open(_file(run, name)) as file:
            if _name(text := file.read(MAX_BYTES)) == name:
                return text
    raise UserError(f"The rows that were given from Python ({name}) are gone or damaged. Give them again.")


def _name(text: bytes) -> str:
    return f"rows:{sha256(text).hexdigest()[:16]}"


def _file(run: Path, name: str) -> Path:
    return run / _FOLDER / f"{name.removeprefix('rows:')}.json.gz"


def _split(rows: Any) -> Split:
    # Whoever has one of these has imported its library.
    pandas, datasets = sys.modules.get("pandas"), sys.modules.get("datasets")
    if datasets and isinstance(rows, datasets.Dataset):
        names = {c: f.names for c, f in rows.features.items() if isinstance(f, datasets.ClassLabel)}
        return Split(rows.to_list(), names)
    if pandas and isinstance(rows, pandas.DataFrame):
        if rows.index.name is not None and rows.index.name not in rows.columns:
            rows = rows.reset_index()
        if (columns := rows.columns.map(str)).has_duplicates:
            raise ValueError(f"two columns are called '{columns[columns.duplicated()][0]}'. Rename one")
        return Split(
            rows.set_axis(columns, axis=1).astype(object).where(pandas.notna, None).to_dict("records"), {}
        )
    if isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows):
        return Split([{str(column): cell for column, cell in row.items()} for row in rows], {})
    raise ValueError("give a path, a list of dicts, a pandas DataFrame or a datasets.Dataset")


def _plain(cell: Any) -> Any:
    """As the cell would come back from a file."""
    if (pandas := sys.modules.get("pandas")) and (cell is pandas.NA or cell is pandas.NaT):
        return None
    if hasattr(cell, "tolist"):  # NumPy's and PyTorch's arrays and numbers
        return cell.tolist()
    if isinstance(cell, Mapping):
        return dict(cell)
    if isinstance(cell, set | frozenset):  # its order changes from one process to the next
        return sorted(cell, key=str)
    return None if isinstance(cell, bytes) else str(cell)
