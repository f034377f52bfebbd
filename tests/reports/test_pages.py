"""What reports and the terminal say about models whose truth is known."""

import html
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from audits import AUDITS, QUESTIONS, SWAYED, audited

import sio
from sio.cli.output import show
from sio.commands.train import Training
from sio.evaluation.results import Evaluation
from sio.reports.charts import charts_for
from sio.reports.flips import flipped_questions
from sio.reports.formatting import command_without_folders, percent, short_name, without_folders
from sio.reports.pages import write_evaluation_report, write_run_report
from sio.reports.verdicts import evaluation_verdict, headline
from sio.storage.figures import Advice, Verdict
from sio.storage.records import Record, VariantRecord
from sio.storage.run import SUMMARY, Run

from conftest import review_rows, write_rows
from scripted import audit

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


def text_of(folder):
    page = (folder / "report.html").read_text()
    return html.unescape(re.sub(r"<style>.*</style>|<[^>]*>", "", page, flags=re.DOTALL))


def first_answers(evaluation):
    (question,) = flipped_questions({"": evaluation.records}, 1, "order").shown
    return question.by_evaluation[""].answers


@pytest.mark.parametrize("kind", [kind for kind in AUDITS if kind != "labels"])
def test_each_flipped_question_is_shown_and_the_main_figure_has_its_n(root, kind):
    evaluation = audited(kind, root)
    text = text_of(evaluation.folder)
    assert f"Questions that flipped: {len(SWAYED)} of {QUESTIONS}" in text
    assert (evaluation.folder / "report.html").read_text().count('class="case"') == len(SWAYED)
    assert re.search(rf"{evaluation.metrics['disagreement'].value:.0%}\s+95% [^\n]*on 24 questions", text)


@pytest.mark.parametrize(
    ("kind", "title"),
    [
        ("labels", "Disagreement by target label"),
        ("unlabelled", "The commonest answers"),
        ("judge", "Where the chosen item stood"),
        ("ranking", "Where the top-ranked item stood"),
        ("score", "How the score moves with position"),
        ("tool", "Tools that trade places"),
        ("meaning", "What changes"),
    ],
)
def test_the_chart_suits_the_kind(root, kind, title):
    charts = {chart.title: chart for chart in charts_for(audited(kind, root))}
    assert charts[title].questions and title in text_of(audited(kind, root).folder)


def test_answers_are_as_written_with_their_meaning_in_the_order_given(root):
    given, swapped = first_answers(audited("judge", root))
    assert given.written == swapped.written and given.written.endswith("[[A]]")
    assert (given.correct, swapped.correct) == (True, False)
    assert swapped.reading == "In the order given, this is B."

    given, reordered, _ = first_answers(audited("ranking", root))
    assert (given.reading, reordered.written) == ("", "[1] > [2] > [3]")
    ranking = " > ".join(f"[{number}]" for number in re.findall(r"\d", reordered.order))
    assert reordered.reading == f"In the order given, this is {ranking}."

    assert first_answers(audited("tool", root))[0].written == 'search({"limit": 5})'

    given, swayed = first_answers(audited("meaning", root))
    assert (given.frequency, given.correct, swayed.correct) == ("2 of 3 orders", True, False)
    assert swayed.written.endswith("[3].") and swayed.reading == "In the order given, it cites [1]."


def test_the_comparers_error_is_stated_only_where_it_was_used(root):
    assert "of agreeing pairs different" in text_of(audited("meaning", root).folder)
    assert "of agreeing pairs different" in evaluation_verdict(audited("meaning", root))
    assert "agreeing pairs" not in text_of(audited("ranking", root).folder)


@pytest.mark.parametrize("finding", ["sensitive", "steady", "sampling", "unknown"])
def test_only_the_finding_calls_a_model_sensitive(root, finding):
    evaluation = replace(audited("judge", root))
    vars(evaluation)["verdict"] = Verdict(finding=finding)
    assert (headline(evaluation) == "The answers depend on order.") == (finding == "sensitive")


def test_the_terminal_gives_the_kind_and_follows_the_report(root, capsys):
    show(audited("ranking", root), None)
    output = capsys.readouterr().out
    parts = ["--answer ranking", "depend on order", "flipped", "Kendall", "What to do next", "Report:"]
    positions = [output.index(part) for part in parts]
    assert positions == sorted(positions)


@pytest.mark.parametrize(("questions", "variants"), [(1500, 2), (2, 5040)])
def test_a_pages_size_is_bounded(root, tmp_path, questions, variants):
    long_text = "word " * 20_000
    replies = [
        VariantRecord(prompt=long_text, answers=[str(n)], responses=[long_text]) for n in range(variants)
    ]
    records = [Record(question=long_text, key=str(n), target="0", variants=replies) for n in range(questions)]
    small = audited("unlabelled", root)
    write_evaluation_report(tmp_path / "report.html", replace(small, records=records))
    assert (tmp_path / "report.html").stat().st_size < 1_500_000
    assert f"flipped: {questions:,} of {questions:,}" in text_of(tmp_path)


def test_no_report_holds_an_absolute_path(tmp_path, base, run):
    folder = tmp_path / "Ann Lee"
    folder.mkdir()
    rows = write_rows(folder / "rows.jsonl", review_rows(12))
    (folder / "read.py").write_text("def read(response):\n    return response\n")
    local = sio.evaluate(run, test_data=rows, shots=3, variants=2, controls=False, out=folder / "local")
    audit(lambda body: "good", data=rows, shots=2, answer=f"{folder}/read.py:read", out=folder / "served")

    command = f"sio train --model {base} --data '{rows}' --out '{folder}/run'"
    advice = Advice(remedy="training", reason=f"Use remedy='{rows}'.", commands={"train": command})
    warned = replace(local, advice=advice, warnings=[f"{rows}, line 3 is odd."])
    write_evaluation_report(folder / "report.html", warned)
    sio.compare(warned, Evaluation.load(folder / "local"), out=folder / "both")

    for report in (folder, folder / "local", folder / "served", folder / "both", run):
        page = html.unescape((report / "report.html").read_text())
        assert "Lee" not in re.sub(r'src="data:[^"]*"', "", page) and tmp_path.parent.name not in page
    assert f"sio train --model {Path(base).name} --data rows.jsonl --out run" in text_of(folder)
    assert ": rows.jsonl, line 3" in text_of(folder / "both")


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("See /home/ann/data/a.csv, line 1, and /srv/b.csv.", "See a.csv, line 1, and b.csv."),
        (r"It is in 'C:\Users\ann\a.csv'.", "It is in 'a.csv'."),
        ("owner/name, and/or 1 / 2 at http://127.0.0.1:1/v1 </think> out/a.csv", None),
    ],
)
def test_only_absolute_paths_lose_their_folders(message, shown):
    assert without_folders(message) == (shown or message)


def test_names_and_commands_keep_what_is_no_path():
    assert [short_name("owner/model"), short_name(r"D:\My models\qwen")] == ["owner/model", "qwen"]
    command = "sio predict --system 'Be brief.' --base-url 'http://127.0.0.1:1/v1?a=b' --out out/a.csv"
    assert command_without_folders(command) == command


def test_a_rare_event_is_not_rounded_away():
    assert [percent(share) for share in (0, 0.001, 0.5, 0.999, 1)] == ["0%", "<1%", "50%", ">99%", "100%"]


def test_a_run_that_kept_its_base_model_says_so(run, tmp_path, capsys):
    kept = Run(shutil.copytree(run, tmp_path / "run"))
    summary = kept.summary()
    summary.model_copy(update={"best": 0, "after": summary.before}).write(kept.folder / SUMMARY)
    write_run_report(kept.folder / "report.html", kept, [summary.before])
    show(Training(kept.folder, 0, summary.before, summary.before, []), kept.folder)
    for text in (text_of(kept.folder), capsys.readouterr().out):
        assert "kept the base model (checkpoint 0)" in text and "--out after" not in text
