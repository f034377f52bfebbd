from pathlib import Path

import pytest
import torch
import transformers as hf

from sio.support.files import read_jsonl
from sio.support.settings import read_toml
from study.generation.__main__ import run
from study.generation.jobs import Result, _counting
from study.generation.plan import Plan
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
