from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers as hf

from sio.data.dataset import load_task
from sio.support.files import read_jsonl
from sio.support.settings import read_toml
from study.generation.__main__ import run
from study.generation.derived import harder, task_of
from study.generation.jobs import Result, _counting
from study.generation.plan import Plan
from study.generation.reranker import Reranker
from study.generation.tables import markdown

import tiny
from conftest import write_rows

SHIPPED = Path(__file__).parents[1] / "study" / "generation"


@pytest.fixture
def reranker(tmp_path):
    torch.manual_seed(0)
    config = tiny.CONFIGS["llama"]()
    config.num_labels = 1
    hf.LlamaForSequenceClassification(config).save_pretrained(tmp_path / "reranker")
    tiny.tokenizer().save_pretrained(tmp_path / "reranker")
    return str(tmp_path / "reranker")


def test_the_shipped_tables_are_those_of_the_shipped_results():
    results = [Result.model_validate(row) for _, row in read_jsonl(SHIPPED / "results.jsonl")]
    page = markdown(Plan.parse(read_toml(SHIPPED / "plan.toml")), {own.job.key: own for own in results})
    assert page == (SHIPPED / "tables.md").read_text()


def test_a_token_with_a_gradient_counts_twice_and_a_resumed_run_adds_to_its_count(tmp_path):
    model, file = tiny.model("llama"), tmp_path / "tokens"
    with _counting(file):
        model(torch.ones(1, 5, dtype=torch.long))
    with _counting(file), torch.no_grad():
        model(torch.ones(1, 3, dtype=torch.long))
    assert file.read_text() == "13"


def test_a_study_runs_counts_its_tokens_and_does_nothing_twice(base, reranker, tmp_path):
    for name, numbers in {"train": range(40), "test": range(40, 46)}.items():
        rows = ({"q": f"{n:02}?", "items": ["aa", "bb"], "answer": "aa"} for n in numbers)
        write_rows(tmp_path / f"{name}.jsonl", rows)
    task = {
        "data": "train.jsonl",
        "test_data": "test.jsonl",
        "input": "q",
        "reorder": "items",
        "answer": "span",
    }
    arms = {
        name: {"recipe": "sft", "set": {"rollout.iterations": steps, "rollout.questions": 1}}
        for name, steps in {"One": 1, "Two": 2, "Three": 3}.items()
    }
    arms["Top"] = arms["One"] | {"reranker": reranker}
    exam = {"model": str(base), "task": task, "questions": 4, "max_new_tokens": 2}
    plan = Plan.parse({"comparisons": [{"title": "A", "exam": exam, "arms": arms}]})
    run(plan, tmp_path / "out", tmp_path, ["One", "Two", "Top"])
    run(plan, tmp_path / "out", tmp_path, ["One"])
    one, two, top = (Result.model_validate(row) for _, row in read_jsonl(tmp_path / "out" / "results.jsonl"))
    assert two.tokens > one.tokens == top.tokens
    assert len(top.scores["accuracy"]) == 4
    assert "Not run: Three." in (tmp_path / "out" / "tables.md").read_text()


def test_a_table_is_like_a_usual_one_with_its_own_keys_laid_over():
    usual = {
        "exam": {"model": "m", "task": {"shots": 3, "input": "q"}, "questions": 4, "max_new_tokens": 2},
        "short": {"recipe": "sft", "set": {"seed": 1, "limit": 2}},
        "arms": {"A": {"like": "short", "set": {"limit": 3}}},
    }
    table = {"title": "T", "exam": {"like": "exam", "task": {"shots": 1}}, "arms": {"like": "arms"}}
    ((name, job),) = Plan.parse({"usual": usual, "comparisons": [table]}).jobs()
    assert (name, job.exam.task, job.arm.set) == ("T: A", {"shots": 1, "input": "q"}, {"seed": 1, "limit": 3})


def test_sums_reach_the_gold_response_and_questions_of_one_draw_are_a_cluster(base, tmp_path):
    for name, numbers in {"train": range(80), "test": range(80, 86)}.items():
        rows = (
            {"q": f"{n} and 1?", "solution": f"{n} + 1 = {n + 1}. The answer is {n + 1}."} for n in numbers
        )
        write_rows(tmp_path / f"{name}.jsonl", rows)
    task = {"data": "stepwise/train.jsonl", "test_data": "stepwise/test.jsonl", "input": "q", "shots": 2}
    task |= {"target": "solution", "answer": "math"}
    assert all(" + 1 = " in q.solution for q in load_task(task_of(task, tmp_path, tmp_path / "made")).train)
    exam = {
        "model": str(base),
        "task": task,
        "questions": 6,
        "variants": 2,
        "per_draw": 3,
        "max_new_tokens": 2,
    }
    run(
        Plan.parse({"comparisons": [{"title": "A", "exam": exam, "arms": {"Base": {}}}]}),
        tmp_path / "out",
        tmp_path,
    )
    ((_, result),) = read_jsonl(tmp_path / "out" / "results.jsonl")
    assert list(Counter(result["clusters"]).values()) == [3, 3]


def test_harder_distractors_are_the_rerankers_best_that_lack_the_answer(reranker):
    passages = [f"p{n} has v{n // 2}" for n in range(6)]
    rows = [
        {
            "question": f"q{n}",
            "passages": [passages[n - 2], passages[n], passages[n - 4]],
            "answers": [f"v{n // 2}"],
            "gold": 1,
        }
        for n in range(6)
    ]
    for n, row in enumerate(harder(rows, reranker=reranker)):
        wrong = [own for own in passages if not own.endswith(f"v{n // 2}")]
        first, right, last = row["passages"]
        best = Reranker(reranker).ranked(row["question"], wrong)[:2]
        assert right == passages[n] and {first, last} == {wrong[index] for index in best}
