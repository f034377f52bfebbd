"""This module reads a file, a folder, a hub id or rows from Python as tables to train on and to test on."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from sio.data.formats import ReadOptions, read_table
from sio.data.in_memory import class_label_names, is_in_memory, read_in_memory
from sio.data.invalid_rows import first_few
from sio.data.shapes import make_table
from sio.data.tables import Table, numbered, without_arrow_padding
from sio.support.errors import UserError

_SPLIT_WORDS = {"train": "train|training", "test": "test|testing", "validation": "validation|valid|val|dev"}
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.,-]+)?")
_METADATA_FILE = re.compile(
    r"(label_names|labels|dataset_(infos?|dict)|state|config|metadata)\.json|readme\..*"
)
_HIDDEN_FILE = re.compile(r"(^|/)(\.|~\$|__)")  # also Excel's lock files, and __MACOSX
_MAX_SUFFIXES_SHOWN = 8
_WITHHELD_LABEL = -1

TablesBySplit = dict[str, list[Table]]


class DataSource(NamedTuple):
    main: Sequence[Table] = ()
    """The training split, or all the rows if the source has no splits."""
    test: Sequence[Table] = ()
    spare: Sequence[Table] = ()
    """The validation split beside a test split, to test on if the test split has no targets."""
    unread: Sequence[str] = ()
    """The names of the files and splits that are not used."""


def read_source(source: str, options: ReadOptions | None = None, name: str = "data") -> DataSource:
    """Reads every split of `source`. Messages call it `name` if it is rows that were given from Python."""
    options = options or ReadOptions()
    path = Path(source)
    unread: list[str] = []
    if is_in_memory(source):
        splits = _read_rows_from_python(source, options, name)
    elif path.is_dir():
        splits, unread = _read_folder(path, options)
    elif path.exists() or options.can_read(path):
        splits = {"train": [read_table(path, options)]}
    elif _HUB_ID.fullmatch(source):
        splits = _read_hub(source, options)
    else:
        raise UserError(f"'{source}' is not a file, a folder or a hub id (owner/name).")

    if len(splits) == 1:
        (tables,) = splits.values()
        return DataSource(tables, unread=unread)
    if "train" not in splits:
        raise UserError(f"{source} has the splits {', '.join(splits)}, and none named train. Give one file.")
    for split, tables in splits.items():
        if split not in _SPLIT_WORDS:
            unread.extend(table.name for table in tables)
    validation = splits.get("validation", [])
    if "test" in splits:
        return DataSource(splits["train"], test=splits["test"], spare=validation, unread=unread)
    return DataSource(splits["train"], test=validation, unread=unread)


def read_demonstrations(source: str, options: ReadOptions) -> Table:
    if not is_in_memory(source):
        return read_table(Path(source), options)
    splits = _read_rows_from_python(source, options, "demos")
    if len(splits) > 1:
        raise UserError(f"`demos` has the splits {', '.join(splits)}. Give one of them.")
    return splits["train"][0]


def default_name(source: str) -> str:
    """Names a task after its file, or after the folder if the file is named for a split."""
    path = Path("rows" if is_in_memory(source) else source)
    stem = Path(path.name.removesuffix(".gz")).stem
    return path.parent.name if stem in ("train", "test", "validation", "data") else stem


def _read_rows_from_python(source: str, options: ReadOptions, name: str) -> TablesBySplit:
    splits = read_in_memory(source)
    tables = {}
    for split, (rows, label_names) in splits.items():
        table_name = f"{name} ({split})" if len(splits) > 1 else name
        tables[split] = [make_table(table_name, numbered(rows), options.as_written, label_names)]
    return tables


def _read_folder(folder: Path, options: ReadOptions) -> tuple[TablesBySplit, list[str]]:
    """Returns the folder's tables, and the names of its entries that were not read."""
    entries = _list_visible(folder, "*", "data/*")
    files = _data_files(entries, options) or _data_files(_list_visible(folder, "*/*"), options)
    if not files:
        suffixes = first_few(options.suffixes, ", ", _MAX_SUFFIXES_SHOWN)
        raise UserError(f"{folder} holds no data files ({suffixes}).")

    files_by_split = {split: _files_named_for(split, files) for split in _SPLIT_WORDS}
    if not files_by_split["train"]:
        held_out = files_by_split["test"] + files_by_split["validation"]
        files_by_split["train"] = [file for file in files if file not in held_out]

    tables: TablesBySplit = {}
    used: set[Path] = set()
    for split, split_files in files_by_split.items():
        for file in split_files:
            tables.setdefault(split, []).append(read_table(folder / file, options))
            used.update((file, file.parent))
    return tables, [entry.as_posix() for entry in entries if entry not in used]


def _list_visible(folder: Path, *patterns: str) -> list[Path]:
    """Returns paths relative to `folder`, in order."""
    paths: list[Path] = []
    for pattern in patterns:
        paths.extend(path.relative_to(folder) for path in folder.glob(pattern))
    return sorted(path for path in paths if not _HIDDEN_FILE.search(path.as_posix()))


def _data_files(paths: Iterable[Path], options: ReadOptions) -> list[Path]:
    return [
        path for path in paths if options.can_read(path) and not _METADATA_FILE.fullmatch(path.name.lower())
    ]


def _files_named_for(split: str, files: Iterable[Path]) -> list[Path]:
    whole_word = re.compile(rf"(^|[^a-z])({_SPLIT_WORDS[split]})([^a-z]|$)")
    return [file for file in files if whole_word.search(file.as_posix().lower())]


def _read_hub(source: str, options: ReadOptions) -> TablesBySplit:
    import datasets

    repository, _, subsets = source.partition(":")
    tables: TablesBySplit = {}
    for subset in subsets.split(","):
        try:
            splits = datasets.load_dataset(repository, subset or None)
        except Exception as error:  # the hub client, HTTP and each file format raise their own kinds
            reason = str(error).strip().split("\n")[0]
            raise UserError(
                f"'{source}' is no local file, and loading it from the hub failed: {reason}"
            ) from None
        for split, dataset in splits.items():
            label_names = class_label_names(dataset)
            # GLUE withholds its test labels, which leaves its validation split to test on.
            if any(set(dataset.unique(column)) == {_WITHHELD_LABEL} for column in label_names):
                continue
            records = numbered(map(without_arrow_padding, dataset))
            table = make_table(f"{source} ({split})", records, options.as_written, label_names)
            tables.setdefault(split, []).append(table)
    return tables
