"""The paper's recipes, end to end on tiny random models of its two classes."""

import pytest

import sio
from sio.data.dataset import load_task
from sio.data.task import build_task
from sio.training.resolve import resolve

import tiny
from conftest import write_rows

SMALL = {
    "rollout": {"iterations": 1, "questions": 1, "samples": 2, "max_new_tokens": 40},
    "optimizer.epochs": 2,
    "validation": {"questions": 1, "samples": 1, "max_new_tokens": 4},
    "reproduce": {"questions": 2, "samples": 2, "max_new_tokens": 4, "noises": ["order,case,space"]},
}


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("maths")
    for name in ("aime", "gsm8k", "math"):
        (folder / name).mkdir()
    lines = [f"{n},1990,Find {n},{n:03d}" for n in range(80)] + [
        "80,2022,Find both,080 or 081 (both were accepted)"
    ]
    (folder / "aime" / "all.csv").write_text("\n".join(["ID,Year,Question,Answer", *lines]))
    write_rows(folder / "aime" / "2024.jsonl", [{"id": 1, "problem": "Find more", "answer": "025"}])
    write_rows(
        folder / "gsm8k" / "train.jsonl",
        [{"question": f"Count {n}", "answer": f"#### {n}"} for n in range(80)],
    )
    (folder / "math" / "train-easy.txt").write_text("".join(f"Solve {n}.\n{n}/7\n" for n in range(80)))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "family"), [("paper-qwen3-4b", "qwen3"), ("paper-gemma-3-4b", "gemma3_multimodal")]
)
def test_a_paper_recipe_runs_and_gives_its_three_tables(recipe, family, data_dir, tmp_path):
    model = tiny.save(tmp_path / "model", family, stop_ids=range(330, 352))
    first, cases, third = sio.reproduce(
        recipe, model=model, data_dir=data_dir, settings=SMALL, out=tmp_path / "out"
    ).tables.values()
    assert [row[0] for row in first if row[0]] == ["Data set", "aime", "gsm8k", "math", "Overall"]
    assert [row[0] for row in third if row[0]] == ["Noise", "order", "order,case,space"]
    assert {"Accuracy (pass@m)", "Self-Inconsistency"} < {row[1] for row in third}
    assert [row[0] for row in cases].count("Jaccard distance") == 2


@pytest.mark.slow
def test_a_dry_run_states_assumptions_tokens_and_memory(cli, base, data_dir):
    limits = [
        "--set=rollout.max_new_tokens=100",
        "--set=validation.max_new_tokens=9",
        "--set=reproduce.max_new_tokens=9",
    ]
    code, output = cli(
        "reproduce",
        "paper",
        "--model",
        base,
        "--data-dir",
        data_dir,
        "--set=rollout.iterations=1",
        "--set=rollout.questions=5",
        *limits,
        "--dry-run",
    )
    assert code == 0 and "Assumed: Thinking mode is off" in output and "GiB" in output
    assert f"{3 * 5 * 28 * 100:,}" in output


@pytest.mark.parametrize("name", ["paper", "paper-qwen3-4b", "paper-gemma-3-4b", "small-gsm8k"])
def test_the_papers_recipes_have_its_objective_and_batch(name, sums):
    recipe, _ = resolve(name, "gsm8k", sio.Task(data=sums), {"model": "any"})
    assert recipe.objective.needs("reference") and not recipe.objective.needs("gold")
    if name.startswith("paper"):
        rollout = recipe.rollout
        assert 3 * rollout.questions * (group := rollout.variants * rollout.samples + rollout.replay) == 3456
        assert recipe.optimizer.groups * group == 96


def test_aime_pools_its_files_and_accepts_either_of_two_answers(data_dir):
    data = load_task(build_task("aime", sio.Task(data=data_dir / "aime")))
    targets = {q.text: q.target for q in (*data.demonstration, *data.train, *data.validation, *data.test)}
    assert targets["Find more"] == "25"
    assert [data.answer_kind.grade(rf"\boxed{{{n}}}", targets["Find both"]).correct for n in (80, 81, 8)] == [
        True,
        True,
        False,
    ]
