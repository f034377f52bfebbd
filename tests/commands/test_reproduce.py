"""The recipes of `sio reproduce`, end to end on tiny random models."""

import pytest

import sio
from sio.data.dataset import load_task
from sio.data.task_files import build_task
from sio.reports.formatting import number
from sio.storage.run import Run
from sio.support.files import read_jsonl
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


@pytest.fixture
def methods_recipe(base, sums, tmp_path):
    """Writes a recipe that compares two methods, with `more` at the end of its [reproduce] table."""

    def write(more=""):
        (tmp_path / "fast.toml").write_text('extends = "sft"\noptimizer.learning_rate = 0.05')
        recipe = tmp_path / "methods.toml"
        recipe.write_text(f"""
            model = "{base}"
            tasks = [{{ data = "{sums}" }}]
            rollout = {{ iterations = 1, questions = 2, samples = 2, max_new_tokens = 40 }}
            validation = {{ questions = 1, samples = 1, max_new_tokens = 4 }}

            [reproduce]
            questions = 4
            variants = 2
            samples = 1
            max_new_tokens = 4
            demonstration_rows = [3, 1]
            methods."Fine-tuning, fast" = {{ extends = "fast.toml" }}
            methods.SIO = {{}}
            {more}
        """)
        return recipe

    return write


@pytest.mark.slow
def test_methods_are_trained_and_compared_on_the_same_questions(methods_recipe, sums, tmp_path):
    out = tmp_path / "out"
    tables = sio.reproduce(methods_recipe(), settings={"rollout.questions": 3}, out=out).tables
    assert [row[0] for row in tables["Methods"][1:]] == ["Base model", "Fine-tuning, fast", "SIO"]
    assert [row[:2] for row in tables["Paired differences"][1:]] == [
        ["Fine-tuning, fast", "Base model"],
        ["SIO", "Base model"],
        ["SIO", "Fine-tuning, fast"],
    ]

    fine_tuning, plain = (Run(out / name / "run").recipe for name in ("fine-tuning-fast", "sio"))
    assert (fine_tuning.objective["sft"], fine_tuning.optimizer["learning_rate"]) == (1, 0.05)
    assert (plain.objective["sft"], plain.objective["gspo"]) == (0, 1)
    assert fine_tuning.rollout["questions"] == plain.rollout["questions"] == 3
    rows = [row for _, row in read_jsonl(sums)]
    shown = load_task(plain.tasks[0]).demonstration
    assert [question.text for question in shown] == [rows[2]["question"], rows[0]["question"]]

    last_step = sio.evaluate(
        out / "fine-tuning-fast" / "run", checkpoint=1, limit=4, variants=2, samples=1, max_new_tokens=4
    )
    assert tables["Methods"][2][-1].startswith(number(last_step.metrics["self_inconsistency"].value))
    assert sio.reproduce(methods_recipe(), settings={"rollout.questions": 3}, out=out).tables == tables


@pytest.mark.parametrize(
    ("more", "settings", "message"),
    [
        ("methods.Last = { rollout.iteration = 2 }", {}, "rollout.iteration"),
        ("methods.sio = {}", {}, "a name with words of its own"),
        ('methods."base model" = {}', {}, "a name with words of its own"),
        ('methods.".." = {}', {}, "a name with words of its own"),
        ('methods.Large = { model = "other" }', {}, "share the recipe's model"),
        ('methods.Again = { extends = "methods.toml" }', {}, "extends itself"),
        ('noises = ["case"]', {}, "methods or noises"),
        ("", {"reproduce.demonstration_rows": [0]}, "demonstration_rows has 0"),
        ("", {"reproduce.demonstration_rows": [10**6]}, "demonstration_rows has 1000000"),
    ],
)
def test_a_mistake_in_any_method_is_refused_before_the_first_trains(
    methods_recipe, tmp_path, more, settings, message
):
    with pytest.raises(sio.UserError, match=message):
        sio.reproduce(methods_recipe(more), settings=settings, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_recipe_that_names_no_data_asks_for_its_folder():
    with pytest.raises(sio.UserError, match=r"holds mawps/ .* --data-dir"):
        sio.reproduce("mawps", dry_run=True)


@pytest.mark.slow
def test_the_plan_of_fine_tuning_counts_one_gold_response_for_each_prompt(methods_recipe):
    _, fine_tuning, sampled, evaluation = sio.reproduce(methods_recipe(), dry_run=True).tables["The plan"]
    assert (fine_tuning[1], fine_tuning[3]) == ("16", "16")
    assert (sampled[1], sampled[3]) == ("2", "8")
    assert (evaluation[1], evaluation[3]) == ("4", "8")


def test_aime_pools_its_files_and_accepts_either_of_two_answers(data_dir):
    data = load_task(build_task("aime", sio.Task(data=data_dir / "aime")))
    targets = {q.text: q.target for q in (*data.demonstration, *data.train, *data.validation, *data.test)}
    assert targets["Find more"] == "25"
    assert [data.answer_kind.grade(rf"\boxed{{{n}}}", targets["Find both"]).correct for n in (80, 81, 8)] == [
        True,
        True,
        False,
    ]
