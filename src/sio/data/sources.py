"""A file, a folder or a hub id, as tables to learn from and tables to test on."""

import re
from pathlib import Path
from typing import NamedTuple

from sio.data.formats import READERS, Readers, read_table
from sio.data.tables import Table, make_table, numbered
from sio.support.errors import UserError

_SPLITS = {"train": "train|training", "test": "test|testing", "validation": "validation|valid|val|dev"}


class Tables(NamedTuple):
    main: list[Table]
    test: list[Table]


def read_source(source: str, readers: Readers = READERS) -> Tables:
    path = Path(source)
    if path.is_dir():
        splits = _read_folder(path, readers)
    elif path.exists() or path.suffix.lower() in readers:
        splits = {"train": [read_table(path, readers)]}
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.,-]+)?", source):
        splits = _read_hub(source)
    else:
        raise UserError(f"'{source}' is not a file, a folder or a hub id (owner/name).")
    if len(splits) == 1:
        return Tables(splits.popitem()[1], [])
    if "train" not in splits:
        raise UserError(f"{source} has the splits {', '.join(splits)}, and none named train. Give one file.")
    return Tables(splits["train"], splits.get("test") or splits.get("validation") or [])


def _read_folder(folder: Path, readers: Readers) -> dict[str, list[Table]]:
    files = [
        path
        for path in sorted([*folder.glob("*"), *folder.glob("data/*")])
        if path.suffix.lower() in readers and not path.name.startswith((".", "~$"))
    ]
    named = {
        split: [
            read_table(f, readers)
            for f in files
            if re.search(rf"(^|[^a-z])({words})([^a-z]|$)", f.stem.lower())
        ]
        for split, words in _SPLITS.items()
    }
    if splits := {split: tables for split, tables in named.items() if tables}:
        return splits
    if not files:
        raise UserError(f"{folder} holds no data files ({', '.join(readers)}).")
    return {"train": [read_table(file, readers) for file in files]}


def _read_hub(source: str) -> dict[str, list[Table]]:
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
                splits.setdefault(split, []).append(make_table(f"{source} ({split})", numbered(rows), names))
    return splits
