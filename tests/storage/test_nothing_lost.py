"""sio never replaces a file that it did not write, nor goes on with another evaluation's."""

import json

import pytest

import sio
from sio import UserError
from sio.storage.run import read_tensors

from conftest import QUICK


@pytest.fixture(scope="module")
def evaluation(base, reviews):
    return sio.evaluate(base, data=reviews, limit=2)


@pytest.mark.parametrize("content", ['{"mine": 1}', '{"format": 1, "model": "mine"}', "[]", "notes", ""])
@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("eval", "evaluation.json"),
        ("overwrite", "evaluation.json"),
        ("overwrite", "metrics.json"),
        ("compare", "comparison.json"),
        ("train", "run.json"),
        ("demo", "tickets/train.jsonl"),
    ],
)
def test_a_users_file_with_one_of_our_names(base, reviews, evaluation, tmp_path, command, name, content):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text(content)
    commands = {
        "eval": lambda: sio.evaluate(base, data=reviews, limit=1, out=tmp_path),
        "overwrite": lambda: sio.evaluate(base, data=reviews, limit=1, out=tmp_path, overwrite=True),
        "compare": lambda: sio.compare(evaluation, evaluation, out=tmp_path),
        "train": lambda: sio.train(base, data=reviews, settings=QUICK, out=tmp_path),
        "demo": lambda: sio.demo(tmp_path, model=base),
    }
    with pytest.raises(UserError, match=r"not written by|not empty|not valid JSON"):
        commands[command]()
    assert {own: own.read_text() for own in tmp_path.rglob("[!.]*.*")} == {path: content}


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("change", [{"controls": False}, {"dtype": "bfloat16"}])
def test_what_changes_an_evaluations_figures_makes_it_another(base, reviews, tmp_path, change, earlier):
    sio.evaluate(base, data=reviews, limit=2, out=tmp_path)
    if earlier:
        stored = json.loads((tmp_path / "evaluation.json").read_text())
        del stored["controls"]
        (tmp_path / "evaluation.json").write_text(json.dumps(stored | {"format": 1}))
        (tmp_path / "replies.sqlite").unlink()
    with pytest.raises(UserError, match=f"holds another .*: {next(iter(change))} was"):
        sio.evaluate(base, data=reviews, limit=2, out=tmp_path, **change)


@pytest.mark.slow
def test_borrowed_responses_that_have_changed_make_it_another(base, sums, tmp_path):
    options = {"data": sums, "shots": 2, "samples": 1, "max_new_tokens": 6, "limit": 1}
    sio.evaluate(base, **options, out=tmp_path / "lender")
    sio.evaluate(base, **options, responses_from=tmp_path / "lender", out=tmp_path / "out")
    sio.evaluate(base, **options, temperature=2, out=tmp_path / "lender", overwrite=True)
    with pytest.raises(UserError, match="responses_fingerprint was"):
        sio.evaluate(base, **options, responses_from=tmp_path / "lender", out=tmp_path / "out")


def test_tensors_that_were_read_do_not_keep_their_file_mapped(run, tmp_path):
    (path := tmp_path / "state").write_bytes((run / "state.safetensors").read_bytes())
    tensors = read_tensors(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert all(
        tensor.equal(tensors[name]) for name, tensor in read_tensors(run / "state.safetensors").items()
    )


@pytest.mark.slow
def test_a_record_of_another_prompt_is_not_resumed_from(base, reviews, tmp_path):
    whole = sio.evaluate(base, data=reviews, limit=2, out=tmp_path)
    records = tmp_path / "records.jsonl"
    records.write_text(records.read_text().replace("Label the text", "Sort the text", 1))
    resumed = sio.evaluate(base, data=reviews, limit=2, out=tmp_path).records
    assert [[v.prompt for v in own.variants] for own in resumed] == [
        [v.prompt for v in own.variants] for own in whole.records
    ]
