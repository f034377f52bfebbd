"""A run resumes by the recipe that it stored, and refuses only what contradicts that."""

import shutil

import pytest
import torch

import sio
from sio import UserError
from sio.training import resolve

from conftest import QUICK, log, weights, write_rows

pytestmark = pytest.mark.slow

SETTINGS = QUICK | {"objective.si": 5}


@pytest.fixture(scope="module")
def command(base, reviews):
    return {"model": base, "recipe": "sio", "data": reviews, "shots": 3, "settings": SETTINGS}


@pytest.fixture(scope="module")
def finished(command, tmp_path_factory):
    return sio.train(**command, out=tmp_path_factory.mktemp("finished")).folder


def test_a_run_resumes_from_its_folder_alone_whatever_the_defaults_have_become(
    command, finished, tmp_path, interrupt, monkeypatch
):
    interrupt(2)
    with pytest.raises(KeyboardInterrupt):
        sio.train(**command, out=tmp_path)
    monkeypatch.delattr(resolve, "default_recipe")
    monkeypatch.delattr(resolve, "default_layers")
    sio.train(out=tmp_path)
    torch.testing.assert_close(weights(tmp_path), weights(finished), atol=0, rtol=0)


@pytest.mark.parametrize(
    "change",
    [{}, {"recipe": None}, {"settings": None}, {"data": None}, {"labels": "bad,good"}, {"seed": 0}],
    ids=str,
)
def test_repeating_or_leaving_out_a_setting_is_no_contradiction(command, finished, change):
    assert sio.train(**command | change, out=finished).after["iteration"] in (0, 2, 4)
    assert len(log(finished, "step")) == 4


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"settings": {"objective.si": 6}}, r"objective\.si was 5\.0 and is now 6\.0"),
        ({"recipe": "labelled"}, r"objective\.gspo was 1\.0 and is now 0\.0"),
        ({"recipe": "gspo"}, r"objective\.di was"),
        ({"no_labels": True}, "use_labels was True"),
        ({"seed": 1}, "seed was 0"),
        ({"limit": 9}, "limit was None"),
        ({"instruction": "Guess."}, "instruction was"),
        ({"data": [{"other": "columns"}]}, r"tasks\.0\.data was"),
    ],
    ids=str,
)
def test_a_contradiction_is_refused_and_named(command, finished, change, named):
    with pytest.raises(UserError, match=f"holds another run.*{named}"):
        sio.train(**command | change, out=finished)


def test_a_recipe_that_lists_no_term_still_contradicts_a_run_of_other_terms(run):
    with pytest.raises(UserError, match=r"holds another run.*objective\.gspo was 0\.0"):
        sio.train(recipe="sio", out=run)


def test_the_command_that_began_a_run_is_no_contradiction_of_what_was_derived_from_it(
    base, reviews, tmp_path
):
    command = {"data": reviews, "shots": 2, "limit": 8, "out": tmp_path, "no_labels": True}
    command |= {"recipe": "sio", "settings": {"objective.gspo": 2, "adapter.value_head": True}}
    assert sio.train(base, **command) == sio.train(base, **command)


def test_columns_are_not_inferred_again_but_changed_rows_are_refused(base, tmp_path):
    rows = [{"passage": f"It is about {n}.", "question": f"{n}?", "label": "ab"[n % 2]} for n in range(60)]
    data = write_rows(tmp_path / "a.jsonl", rows)
    options = {"recipe": "labelled", "data": data, "shots": 3, "limit": 8, "out": tmp_path / "run"}
    run = sio.train(base, input="question", **options)
    assert sio.train(base, **options) == run
    write_rows(data, rows[1:])
    with pytest.raises(UserError, match="data_fingerprints was"):
        sio.train(base, **options)


def test_the_code_that_a_folder_names_runs_only_if_it_is_named_again_or_trusted(command, finished, tmp_path):
    marker = tmp_path / "ran"
    (tmp_path / "mine.py").write_text(f"open({str(marker)!r}, 'w').close()\ndef reward(**columns): ...\n")
    name = f"{tmp_path / 'mine.py'}:reward"
    manifest = shutil.copytree(finished, tmp_path / "run") / "run.json"
    manifest.write_text(manifest.read_text().replace('"rewards": []', f'"rewards": ["{name}"]'))
    with pytest.raises(UserError, match="--trust-remote-code"):
        sio.train(**command, out=tmp_path / "run")
    assert not marker.exists()
    for consent in ({"trust_remote_code": True}, {"settings": {"rollout.rewards": name}}):
        plan = sio.train(**consent, out=tmp_path / "run", dry_run=True)
        assert plan.settings["rollout"]["rewards"] == [name]
