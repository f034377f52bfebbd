"""This module holds rows that were given from Python, as a list, a DataFrame or a `datasets.Dataset`.

A task refers to such rows by a name made from their content, such as `rows:0123456789abcdef`, so the task
stays plain text that can be stored and compared. A run keeps a copy of the rows under that name.
"""

import gzip
import json
import re
import sys
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from sio.data.tables import without_arrow_padding
from sio.support.errors import UserError
from sio.support.files import MAX_BYTES, write_bytes

_FOLDER_IN_RUN = "rows"
_compressed_rows: dict[str, bytes] = {}
"""The rows that this process was given, as gzipped JSON, by name."""
_run_folders: list[Path] = []
"""The runs whose copies may be read, with the one opened last in front."""


class InMemorySplit(NamedTuple):
    rows: list[Any]
    label_names: Mapping[str, Sequence[str]]


def is_in_memory(name: str | None) -> bool:
    return bool(name and re.fullmatch(r"rows:[0-9a-f]{16}", name))


def register_rows(rows: Any) -> str:
    """Remembers the rows, and returns the name that `read_in_memory` takes.

    `rows` is a list of dicts, a DataFrame, a Dataset, or a mapping from `train` and `test` to any of those.
    """
    has_splits = isinstance(rows, Mapping) and "train" in rows
    tables = rows if has_splits else {"train": rows}
    splits = {split: _to_split(table) for split, table in tables.items()}
    content = _to_json(splits).encode()
    if len(content) > MAX_BYTES:
        raise ValueError(f"the rows are over the limit of {MAX_BYTES >> 20} MiB. Use a sample of them")
    name = _name_from_content(content)
    if name not in _compressed_rows:
        _compressed_rows[name] = _compress(content)
    return name


def plain_row(row: Any) -> dict[str, Any]:
    """Returns a dict or a pandas Series as `read_in_memory` would give it back. Nothing is remembered."""
    if not callable(getattr(row, "items", None)):
        raise ValueError(f"give a dict of its columns, not a {type(row).__name__}")
    plain: dict[str, Any] = json.loads(_to_json({str(column): cell for column, cell in row.items()}))
    return plain


def read_in_memory(name: str) -> dict[str, InMemorySplit]:
    """Returns the named rows by split, from this process or from a run that `register_run` has opened."""
    content = gzip.decompress(_compressed_rows[name]) if name in _compressed_rows else _read_from_runs(name)
    return {split: InMemorySplit(*fields) for split, fields in json.loads(content).items()}


def save_in_run(run: Path, names: Iterable[str | None], columns: Collection[str] | None = None) -> None:
    """Copies into a run folder those of the named sources that are rows from Python.

    With `columns`, no other column is stored. The copy keeps the name of the whole, so the run's task finds
    it and the same call to `train` resumes the run.
    """
    for name in names:
        if name is None or not is_in_memory(name):
            continue
        splits = read_in_memory(name)
        if columns is not None:
            splits = {split: _select_columns(table, columns) for split, table in splits.items()}
        content = json.dumps(splits).encode()
        if _name_from_content(content) != name:
            content = _name_line(name) + content
        write_bytes(_path_in_run(run, name), _compress(content))


def register_run(run: Path) -> None:
    """Lets `read_in_memory` find the rows that this run has kept.

    Two runs may keep different columns of the same rows, so the run that was opened last is tried first.
    """
    folder = run.resolve()
    _run_folders[:] = [folder, *(other for other in _run_folders if other != folder)]


def class_label_names(dataset: Any) -> dict[str, list[str]]:
    """Returns the names of the classes in each `ClassLabel` column of a `datasets.Dataset`."""
    from datasets import ClassLabel

    features = dataset.features.items()
    return {column: feature.names for column, feature in features if isinstance(feature, ClassLabel)}


def _read_from_runs(name: str) -> bytes:
    for run in _run_folders:
        with suppress(OSError, EOFError, zlib.error), gzip.open(_path_in_run(run, name)) as file:
            content = file.read(MAX_BYTES)
            if content.startswith(_name_line(name)) or _name_from_content(content) == name:
                return content.removeprefix(_name_line(name))
    raise UserError(f"The rows that were given from Python ({name}) are gone or damaged. Give them again.")


def _name_from_content(content: bytes) -> str:
    return f"rows:{sha256(content).hexdigest()[:16]}"


def _name_line(name: str) -> bytes:
    """A copy that lacks some columns no longer hashes to its name, so it starts with the name."""
    return f"{name}\n".encode()


def _path_in_run(run: Path, name: str) -> Path:
    return run / _FOLDER_IN_RUN / f"{name.removeprefix('rows:')}.json.gz"


def _compress(content: bytes) -> bytes:
    return gzip.compress(content, compresslevel=1, mtime=0)


def _select_columns(split: InMemorySplit, columns: Collection[str]) -> InMemorySplit:
    def select(by_column: Mapping[str, Any]) -> dict[str, Any]:
        return {column: value for column, value in by_column.items() if column in columns}

    return InMemorySplit([select(row) for row in split.rows], select(split.label_names))


def _to_split(table: Any) -> InMemorySplit:
    # Both libraries are slow to import, and whoever has one of their tables has imported it already.
    datasets = sys.modules.get("datasets")
    pandas = sys.modules.get("pandas")
    if datasets and isinstance(table, datasets.Dataset):
        rows = [without_arrow_padding(row) for row in table.to_list()]
        return InMemorySplit(rows, class_label_names(table))
    if pandas and isinstance(table, pandas.DataFrame):
        return InMemorySplit(_frame_rows(table), {})
    if isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):
        return InMemorySplit([{str(column): cell for column, cell in row.items()} for row in table], {})
    raise ValueError("give a path, a list of dicts, a pandas DataFrame or a datasets.Dataset")


def _frame_rows(frame: Any) -> list[dict[str, Any]]:
    """A named index becomes a column, and every kind of missing value becomes None."""
    if frame.index.name is not None and frame.index.name not in frame.columns:
        frame = frame.reset_index()
    columns = frame.columns.map(str)
    if columns.has_duplicates:
        raise ValueError(f"two columns are called '{columns[columns.duplicated()][0]}'. Rename one")
    cells = frame.set_axis(columns, axis=1).astype(object)
    return cells.where(cells.notna(), None).to_dict("records")


def _to_json(value: Any) -> str:
    try:
        return json.dumps(value, default=_to_json_type)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"its cells must be text, numbers, lists or dicts ({error})") from None


def _to_json_type(cell: Any) -> Any:
    """Returns a cell that JSON cannot hold as it would come back from a file."""
    pandas = sys.modules.get("pandas")
    if pandas and (cell is pandas.NA or cell is pandas.NaT):
        return None
    if hasattr(cell, "tolist"):  # NumPy's and PyTorch's arrays and numbers
        return cell.tolist()
    if isinstance(cell, Mapping):
        return dict(cell)
    if isinstance(cell, set | frozenset):  # its order changes from one process to the next
        return sorted(cell, key=str)
    return None if isinstance(cell, bytes) else str(cell)
