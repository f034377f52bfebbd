"""A file, a folder or a hub id, as tables to learn from and tables to test on."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sio.data.formats import ReadOptions, read_table
from sio.data.in_memory import is_in_memory, read_in_memory
from sio.data.invalid_rows import first_few
from sio.data.shapes import make_table
from sio.data.tables import Table, numbered, without_arrow_padding
from sio.support.errors import UserError

_SPLITS = {"train": "train|training", "test": "test|testing", "validation": "validation|valid|val|dev"}
_ABOUT_THE_DATA = re.compile(
    r"(label_names|labels|dataset_(infos?|dict)|state|config|metadata)\.json|readme\..*"
)


class DataSource(NamedTuple):
    main: Sequence[Table] = ()
    test: Sequence[Table] = ()
    spare: Sequence[Table] = ()
    """The validation split beside a test split, to test on if that has no targets."""
    unread: Sequence[str] = ()


def read_source(source: str, reading: ReadOptions | None = None, what: str = "data") -> DataSource:
    """`what` names rows that were given from Python."""
    path, reading = Path(source), reading or ReadOptions()
    unread: list[str] = []
    if is_in_memory(source):
        splits = _read_given(source, reading, what)
    elif path.is_dir():
        splits, unread = _read_folder(path, reading)
    elif path.exists() or reading.reader_of(path):
        splits = {"train": [read_table(path, reading)]}
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.,-]+)?", source):
        splits = _read_hub(source, reading)
    else:
        raise UserError(f"'{source}' is not a file, a folder or a hub id (owner/name).")
    if len(splits) == 1:
        return DataSource(splits.popitem()[1], unread=unread)
    if "train" not in splits:
        raise UserError(f"{source} has the splits {', '.join(splits)}, and none named train. Give one file.")
    unread += [table.name for split, tables in splits.items() if split not in _SPLITS for table in tables]
    test, validation = splits.get("test", []), splits.get("validation", [])
    return DataSource(splits["train"], test or validation, test and validation, unread)


def read_demonstrations(source: str, reading: ReadOptions) -> Table:
    if not is_in_memory(source):
        return read_table(Path(source), reading)
    if len(splits := _read_given(source, reading, "demos")) > 1:
        raise UserError(f"`demos` has the splits {', '.join(splits)}. Give one of them.")
    return splits["train"][0]


def _read_given(source: str, reading: ReadOptions, what: str) -> dict[str, list[Table]]:
    splits = read_in_memory(source)
    return {
        split: [
            make_table(what + f" ({split})" * (len(splits) > 1), numbered(rows), reading.as_written, names)
        ]
        for split, (rows, names) in splits.items()
    }


def _read_folder(folder: Path, reading: ReadOptions) -> tuple[dict[str, list[Table]], list[str]]:
    """Files named for no split are the training rows, unless some are named for that."""

    def found(*patterns: str) -> list[Path]:
        paths = [path for pattern in patterns for path in folder.glob(pattern)]
        return sorted(path for path in paths if not re.search(r"(^|/)(\.|~\$|__)", name(path)))

    def name(path: Path) -> str:
        return path.relative_to(folder).as_posix()

    def data(paths: list[Path]) -> list[Path]:
        return [p for p in paths if reading.reader_of(p) and not _ABOUT_THE_DATA.fullmatch(p.name.lower())]

    files = data(found("*", "data/*")) or data(found("*/*"))
    if not files:
        raise UserError(f"{folder} holds no data files ({first_few(list(reading.readers), ', ', 8)}).")
    splits = {
        split: [file for file in files if re.search(rf"(^|[^a-z])({words})([^a-z]|$)", name(file).lower())]
        for split, words in _SPLITS.items()
    }
    splits["train"] = splits["train"] or [f for f in files if f not in splits["test"] + splits["validation"]]
    read = {path for own in splits.values() for file in own for path in (file, file.parent)}
    unread = [name(path) for path in found("*", "data/*") if path not in read]
    return {
        split: [read_table(file, reading) for file in own] for split, own in splits.items() if own
    }, unread


def _read_hub(source: str, reading: ReadOptions) -> dict[str, list[Table]]:
    import datasets

    repository, _, subsets = source.partition(":")
    splits: dict[str, list[Table]] = {}
    for subset in subsets.split(","):
        try:
            loaded = datasets.load_dataset(repository, subset or None)
        except Exception as error:  # the hub client, HTTP and each file format raise their own kinds
            reason = str(error).strip().split("\n")[0]
            raise UserError(
                f"'{source}' is no local file, and loading it from the hub failed: {reason}"
            ) from None
        for split, rows in loaded.items():
            names = {c: f.names for c, f in rows.features.items() if isinstance(f, datasets.ClassLabel)}
            # GLUE withholds its test labels as -1, which leaves its validation split to test on.
            if not any(set(rows.unique(column)) == {-1} for column in names):
                table = make_table(
                    f"{source} ({split})",
                    numbered(map(without_arrow_padding, rows)),
                    reading.as_written,
                    names,
                )
                splits.setdefault(split, []).append(table)
    return splits
