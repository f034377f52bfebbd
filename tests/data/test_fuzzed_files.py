"""Whatever a file holds, it is read or refused with a message."""

import csv
import os
import random
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

from sio import Task, UserError
from sio.data.dataset import load_task
from sio.data.formats import read_table

from conftest import write_rows

pytestmark = pytest.mark.slow

ROUNDS = int(os.environ.get("SIO_FUZZ_ROUNDS", 300))
SAMPLES = sorted(path for path in (Path(__file__).parent / "cases").glob("*.*") if path.suffix != ".xlsx")
BYTES = [
    *(bytes([byte]) for byte in b"\"',;|\t\n\r\0\\[]{}:\xff"),
    b"null",
    b"\\ud83d",
    b"\xef\xbb\xbf",
    b"1e999",
]
NAMES = ["text", "question", "label", "answer", "answers", "choices", "a", "b", "gold", "system", "history"]
NAMES += [
    "messages",
    "prompt",
    "completion",
    "target_scores",
    "role",
    "content",
    "name",
    "function",
    "parameters",
]
ATOMS = [
    None,
    True,
    0,
    1,
    -1,
    2.5,
    float("nan"),
    "",
    "A",
    "b",
    "tie",
    "user",
    "assistant",
    "so it is",
    "['x']",
]
TASKS = [{}, {"labels": "x,y"}, {"choices": "choices"}, {"reorder": "choices"}, {"answer": "span"}]
TASKS += [
    {"reorder": "a,b", "positions": "A,B"},
    {"reorder": "choices", "positions": "A,B,C", "cluster": "text"},
]
TASKS += [
    {"reorder": "choices", "template": "{{ text }} {{ choices }}"},
    {"reorder": "choices", "answer": "tool"},
]


def value(rng, depth=3):
    kind = rng.random() if depth else 0
    if kind < 0.5:
        return rng.choice(ATOMS)
    inner = [value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return inner if kind < 0.75 else {rng.choice(NAMES): item for item in inner}


def load(path, **fields):
    with suppress(UserError):
        data = load_task(Task(test_data=path, shots=0, **fields))
        assert data.fingerprint() and len(set(data.test)) == len(data.test) > 0
        for question in data.test:
            assert not question.items or question.arrange(range(len(question.items))) == question.text
            assert question.right_item in (None, *range(len(question.items)))
        return data


def test_damaged_files(tmp_path):
    rng = random.Random(0)
    read = 0
    for _ in range(ROUNDS):
        sample = rng.choice(SAMPLES)
        content = bytearray(sample.read_bytes()[: rng.choice([40, 400, None])])
        for _ in range(rng.randrange(1, 5)):
            start = rng.randrange(len(content))
            content[start : start + rng.randrange(3)] = rng.choice(BYTES)
        (tmp_path / sample.name).write_bytes(content)
        read += load(tmp_path / sample.name) is not None
    assert read > ROUNDS / 5


def test_damaged_workbooks(tmp_path):
    rng = random.Random(0)
    read = 0
    with zipfile.ZipFile(SAMPLES[0].with_name("formatted-far-cell.xlsx")) as book:
        parts = {name: book.read(name).replace(b"1048576", b"99") for name in book.namelist()}
    for _ in range(ROUNDS // 10):
        name = rng.choice(sorted(parts))
        start = rng.randrange(len(parts[name]))
        with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as book:
            for part, content in parts.items():
                book.writestr(
                    part, content[:start] + b"7" + content[start + 1 :] if part == name else content
                )
        read += load(tmp_path / "a.xlsx") is not None
    assert read


def test_rows_of_any_shape(tmp_path):
    rng = random.Random(0)
    read = 0
    for _ in range(ROUNDS):
        rows = [{"text": f"q {n}", "choices": ["x", "y"], "a": "x", "b": "y", "label": "A"} for n in range(6)]
        for name in rng.sample(NAMES, rng.randrange(1, 3)):
            for row in rows[: rng.choice([1, 6])]:
                row[name] = value(rng)
        read += load(write_rows(tmp_path / "a.jsonl", rows), **rng.choice(TASKS)) is not None
    assert read > ROUNDS / 5


def test_what_a_csv_writer_wrote_comes_back(tmp_path):
    rng = random.Random(0)
    for _ in range(ROUNDS):
        texts = [
            f"<{''.join(rng.choices(['a', 'b c', *',;|', chr(9), chr(10), chr(34)], k=6))}>" for _ in range(5)
        ]
        with (tmp_path / "a.csv").open("w", newline="") as file:
            rows = [("text", "label"), *((text, rng.choice(["yes", "no"])) for text in texts)]
            csv.writer(file, delimiter=rng.choice(",;|\t")).writerows(rows)
        assert read_table(tmp_path / "a.csv").texts("text") == texts
