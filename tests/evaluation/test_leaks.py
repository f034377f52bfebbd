"""A run and its export know their rows under any wording. A run trusts no file that it did not read."""

import json
import re
import shutil
from pathlib import Path

import pytest

import sio
from sio import UserError
from sio.data.dataset import load_task
from sio.evaluation.leaks import HashedRows, TrainedRows, row_of
from sio.prompts.question import Question
from sio.storage.run import Run

from conftest import QUICK, review_rows, write_rows

pytestmark = pytest.mark.slow

SHORT = QUICK | {"rollout.iterations": 1, "rollout.questions": 40, "validation.questions": 2}


def options_rows(turn=0):
    def row(n):
        options = [f"{colour} {n}" for colour in ("red", "green", "blue")]
        return {
            "question": f"{n} goes with?",
            "choices": options[turn:] + options[:turn],
            "answer": options[0],
        }

    return list(map(row, range(200)))


@pytest.fixture(scope="module")
def runs(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, rows in {"reviews": review_rows(), "options": options_rows()}.items():
        rows = [row | {"topic": "shops"} for row in rows]
        sio.train(
            base, data=write_rows(folder / f"{name}.jsonl", rows), shots=3, settings=SHORT, out=folder / name
        )
    return folder


def edit_manifest(run, change):
    manifest = json.loads((run / "run.json").read_text())
    change(manifest)
    (run / "run.json").write_text(json.dumps(manifest))


@pytest.fixture(params=["as written", "as an earlier release wrote it"])
def copy(request, runs, tmp_path):
    def copy_run(name):
        run = shutil.copytree(runs / name, tmp_path / name)
        data = shutil.copy(runs / f"{name}.jsonl", tmp_path)
        edit_manifest(
            run,
            lambda manifest: manifest.update(
                json.loads(json.dumps(manifest).replace(str(runs / f"{name}.jsonl"), data))
            ),
        )
        if request.param != "as written":
            edit_manifest(run, lambda manifest: [manifest.pop(key) for key in ("rows", "files", "weights")])
        return run

    return copy_run


def trained_numbers(run):
    stored = Run(run)
    numbers = {
        int(q.text.split()[0])
        for q in load_task(stored.recipe.tasks[0]).train
        if q.key in stored.manifest.trained_on
    }
    assert len(numbers) == 40
    return numbers


def assert_kept_out(base, run, trained, **task):
    before, after = (
        sio.evaluate(model, variants=2, shots=3, controls=False, **task) for model in (base, run)
    )
    old, new = ({int(re.search(r"\d+", r.question)[0]) for r in audit.records} for audit in (before, after))
    assert old & trained and new == old - trained
    assert len(sio.compare(before, after).pairs) == len(new)
    return after.warnings


@pytest.mark.parametrize("template", ["Review: {{ text }}", "About {{ topic }}: {{ text | upper }}"])
def test_another_template(base, copy, template):
    run = copy("reviews")
    warnings = assert_kept_out(
        base, run, trained_numbers(run), data=run.with_suffix(".jsonl"), template=template
    )
    assert not any("cannot tell" in warning for warning in warnings)


def test_options_in_another_order(base, copy, tmp_path):
    run = copy("options")
    assert_kept_out(
        base, run, trained_numbers(run), data=write_rows(tmp_path / "turned.jsonl", options_rows(turn=1))
    )


def test_a_file_with_other_punctuation_and_column_names(base, copy, tmp_path):
    run = copy("reviews")
    rows = [{"sentence": f'"{row["text"]}."', "label": row["label"]} for row in review_rows()]
    assert_kept_out(base, run, trained_numbers(run), data=write_rows(tmp_path / "edited.jsonl", rows))


def test_rows_that_were_rewritten_are_said_to_be_untraceable(copy):
    run = copy("reviews")
    data = write_rows(
        run.with_suffix(".jsonl"), [row | {"text": f"well {row['text']}"} for row in review_rows()]
    )
    with pytest.raises(UserError, match="name it yourself: --data FILE"):
        sio.evaluate(run, dry_run=True)
    warnings = sio.evaluate(run, data=data, limit=2).warnings
    assert any("40 of the 40 rows" in warning and "cannot tell" in warning for warning in warnings)


def test_a_file_that_has_grown_is_still_the_runs(copy):
    run = copy("reviews")
    write_rows(run.with_suffix(".jsonl"), review_rows(300))
    assert not any("trained on" in warning for warning in sio.evaluate(run, limit=2).warnings)


@pytest.mark.parametrize("field", ["demos", "test_data", "data"])
@pytest.mark.parametrize("name", ["private.jsonl", "private.csv"])
def test_a_run_cannot_name_a_file_that_it_never_read(copy, tmp_path, cli, field, name):
    run, secret = copy("reviews"), tmp_path / name
    write_rows(secret, [row | {"text": f"the password {n}"} for n, row in enumerate(review_rows(30))])
    edit_manifest(run, lambda manifest: manifest["recipe"]["tasks"][0].update({field: str(secret)}))
    code, output = cli("eval", "--model", run, "--limit", 1, "--out", tmp_path / "out")
    assert code == 2 and "name it yourself" in output and "password" not in output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("earlier", [False, True])
def test_a_runs_own_demonstrations_serve_however_their_file_is_saved(base, reviews, tmp_path, earlier):
    demos = write_rows(tmp_path / "demos.jsonl", [{"text": text, "label": "good"} for text in "abc"])
    run = sio.train(
        base, data=reviews, demos=demos, settings=QUICK | {"rollout.iterations": 1}, out=tmp_path / "run"
    ).folder
    if earlier:
        edit_manifest(run, lambda manifest: [manifest.pop(key) for key in ("rows", "files")])
    expected = sio.evaluate(run, dry_run=True).examples
    demos.write_bytes(demos.read_bytes().replace(b"\n", b"\r\n"))
    assert sio.evaluate(run, dry_run=True).examples == expected


def test_a_demonstration_with_its_options_reordered_is_no_test_question(base, tmp_path):
    demos = write_rows(tmp_path / "demos.jsonl", options_rows()[:3])
    with pytest.raises(UserError, match=r"leak.*3 questions that are among the demonstrations"):
        sio.evaluate(base, demos=demos, test_data=write_rows(tmp_path / "a.jsonl", options_rows(1)[:3]))
    test = write_rows(tmp_path / "b.jsonl", options_rows(1)[:5])
    assert sio.evaluate(base, demos=demos, test_data=test, dry_run=True).questions == 2


@pytest.fixture(scope="module")
def exports(runs):
    for name in ("reviews", "options"):
        sio.export(runs / name, out=runs / "exports" / name)
    return runs / "exports"


def reworded_reviews(folder):
    rows = [{"sentence": f'"{row["text"]}."', "label": row["label"]} for row in review_rows()]
    return write_rows(folder / "edited.jsonl", rows)


def test_a_published_export_leaves_its_rows_out_of_an_audit(base, runs, exports, tmp_path):
    alone = shutil.copytree(exports / "reviews", tmp_path / "downloaded")
    trained = trained_numbers(runs / "reviews")
    template = "About {{ topic }}: {{ text | upper }}"
    assert_kept_out(base, alone, trained, data=runs / "reviews.jsonl", template=template)
    assert_kept_out(base, alone, trained, data=reworded_reviews(tmp_path))
    turned = write_rows(tmp_path / "turned.jsonl", options_rows(turn=1))
    assert_kept_out(base, exports / "options", trained_numbers(runs / "options"), data=turned)


def test_an_export_brings_its_task_to_an_audit_and_flags_override_it(runs, exports):
    data = runs / "reviews.jsonl"
    of_run, of_export = (sio.evaluate(f / "reviews", data=data, dry_run=True) for f in (runs, exports))
    assert (of_export.examples, of_export.questions) == (of_run.examples, of_run.questions)
    assert of_export.examples[0].count("<turn>user") == 4
    more_shots = sio.evaluate(exports / "reviews", data=data, shots=5, dry_run=True)
    assert more_shots.examples[0].count("<turn>user") == 6

    all_rows = sio.evaluate(exports / "reviews", test_data=data, variants=2, controls=False)
    assert len(all_rows.records) == 200 - 40 - 3  # less the trained rows and the export's demonstrations


@pytest.mark.parametrize("exported", [False, True])
def test_a_prediction_grades_no_trained_row_under_any_prompt(runs, exports, tmp_path, exported):
    model = (exports if exported else runs) / "reviews"
    prompt = [
        {"role": "user", "content": "Review: fine"},
        {"role": "assistant", "content": "good"},
        {"role": "user", "content": "Review: awful"},
        {"role": "assistant", "content": "bad"},
        {"role": "user", "content": "Review: {{ sentence }}"},
    ]
    prediction = sio.predict(model, data=reworded_reviews(tmp_path), prompt=prompt)
    assert (len(prediction), prediction.accuracy.n) == (200, 200 - 40)
    assert not any("does not record" in warning for warning in prediction.warnings)


def test_an_export_without_hashes_says_so():
    stored = Path(__file__).parents[1] / "stored" / "format-1"
    for command in (sio.predict, sio.evaluate):
        warnings = command(stored / "export", data=stored / "reviews.jsonl", limit=2).warnings
        assert any("does not record its training rows" in warning for warning in warnings)


def test_an_exports_hashes_confirm_a_whole_row_but_not_one_cell():
    def question(**row):
        return Question("", row=row, inputs=tuple(row.values()))

    trained = TrainedRows([row_of(question(name="Ann", note="owes 5"))])
    assert trained.hashes("salt") != trained.hashes("pepper")
    hashed = HashedRows("salt", trained.hashes("salt"))
    assert hashed.matching(question(id=7, who="ANN", text="Owes 5."), reworded=True)
    assert not hashed.matching(question(name="Ann"), reworded=True)


def test_a_list_in_pythons_notation_keeps_the_digest_that_stored_runs_hold():
    assert row_of(Question("", inputs=("['red', 'green']",))) == "7b35faf51002"
