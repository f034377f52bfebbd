import re

import pytest
import torch
import transformers as hf

import sio
from sio import Task, UserError
from sio.commands.experiments import Experiments
from sio.commands.reproduce import with_data
from sio.data.dataset import load_task
from sio.prompts.question import Question
from sio.training.recipe import read_recipe
from sio.training.resolve import resolve
from study.__main__ import STUDY_DIR, run_study
from study.baselines import Reranker
from study.data import make_task, split_for_few_labels, with_hard_distractors, with_longer_lists
from study.jobs import TRAINING_SECTIONS, counting_tokens
from study.plan import Arm, Setup, StudyJob, StudyPlan
from study.results import JobResult, JobScores, ResultStore
from study.scores import score_labels
from study.tables import arm_results, as_markdown, mean_of, paired_difference

import tiny
from conftest import review_rows, write_rows

BRIEF = {"rollout.iterations": 1, "rollout.questions": 2, "optimizer.learning_rate": 0.02}
MAWPS_TRAINING_ROWS = 1227
ANY_SETUP = Setup(model="any", task={}, questions=8)


def plan_of(setup, arms, **fields):
    comparison = {"title": "A", "setup": setup, "arms": arms, "metrics": ["accuracy"], **fields}
    return StudyPlan.parse({"comparisons": [comparison], "notes": {"old": "Another way."}})


def results_by_arm(plan, out):
    return arm_results(plan.comparisons[0], ResultStore(out / "results.jsonl").read())


def stored_evaluation(out, result):
    return out / "runs" / "evaluations" / result.job.evaluation_key


def result_of(scores, **job):
    return JobResult(job=StudyJob(**{"setup": ANY_SETUP, "arm": Arm()} | job), scores=scores)


def labelled(targets, answers, draw=0):
    questions = [Question(f"q{number}", target) for number, target in enumerate(targets)]
    return result_of(score_labels(list(answers), questions), draw=draw)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("reranker")
    tokenizer = tiny.tokenizer()
    config = hf.BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        initializer_range=0.5,
        num_labels=1,
    )
    hf.BertForSequenceClassification(config).save_pretrained(folder)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def shipped():
    return StudyPlan.read(STUDY_DIR / "plan.toml"), ResultStore(STUDY_DIR / "results.jsonl").read()


@pytest.fixture(scope="module")
def finished(base, reviews, tmp_path_factory):
    setup = {"model": str(base), "task": {"data": reviews.name, "shots": 3}, "questions": 12, "variants": 4}
    arms = {
        "Base": {},
        "Calibrated": {"remedy": "calibration"},
        "Short": {"recipe": "sft", "set": BRIEF},
        "Long": {"recipe": "sft", "set": BRIEF | {"rollout.iterations": 2}},
        "Skipped": {"recipe": "sio"},
    }
    plan = plan_of(setup, arms, baselines=["Base"])
    out = tmp_path_factory.mktemp("study")
    run_study(plan, out, reviews.parent, ["A: Base", "Calibrated", "Short", "L*g"])
    return plan, out


@pytest.mark.slow
def test_a_study_counts_its_tokens_and_shows_only_what_has_run(finished):
    plan, out = finished
    arms = results_by_arm(plan, out)
    assert arms["Long"][0].training_tokens > arms["Short"][0].training_tokens > 0
    assert arms["Long"][0].settings["rollout"]["iterations"] == 2
    page = (out / "tables.md").read_text()
    assert "| Long |" in page and "Skipped" not in page
    assert "it is" not in (out / "results.jsonl").read_text()


@pytest.mark.slow
def test_figures_and_intervals_are_those_of_evaluate_and_compare(finished):
    plan, out = finished
    arms = results_by_arm(plan, out)
    comparison = sio.compare(*(stored_evaluation(out, arms[name][0]) for name in ("Base", "Long")))
    for metric in ("accuracy", "flip_rate", "self_inconsistency", "top_answer_share", "macro_f1"):
        expected = comparison.metrics[metric].after.value
        assert mean_of(metric, arms["Long"]) == pytest.approx(expected, abs=1e-5), metric
    for metric in ("accuracy", "flip_rate", "self_inconsistency"):
        difference = paired_difference(metric, arms["Long"], arms["Base"])
        assert dict(difference) == pytest.approx(dict(comparison.metrics[metric].difference), abs=1e-4)


@pytest.mark.slow
def test_a_remedy_is_read_from_the_base_models_evaluation(finished, base, reviews):
    plan, out = finished
    arms = results_by_arm(plan, out)
    assert stored_evaluation(out, arms["Calibrated"][0]) == stored_evaluation(out, arms["Base"][0])
    remedy = sio.evaluate(base, data=reviews, shots=3, limit=12, controls=False).remedies["calibration"]
    assert mean_of("accuracy", arms["Calibrated"]) == pytest.approx(remedy.accuracy.value, abs=1e-5)


@pytest.mark.slow
def test_a_study_resumes_from_its_results_alone(finished, reviews, tmp_path):
    plan, out = finished
    lines = (out / "results.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "results.jsonl").write_text("".join(lines[:-1]))
    run_study(plan, tmp_path, None)
    assert "| Long |" not in (tmp_path / "tables.md").read_text()
    run_study(plan, tmp_path, reviews.parent, ["Short", "Long"])
    assert len(list(tmp_path.glob("runs/training/*/run.json"))) == 1
    assert (tmp_path / "results.jsonl").read_text() == "".join(lines)


@pytest.mark.slow
def test_tuning_asks_the_validation_questions_and_keeps_their_clusters(base, tmp_path):
    for name, numbers in {"train": range(200), "test": range(200, 206)}.items():
        rows = (
            {"q": f"{n} and 1?", "solution": f"{n} + 1 = {n + 1}. The answer is {n + 1}.", "group": n // 2}
            for n in numbers
        )
        write_rows(tmp_path / f"{name}.jsonl", rows)
    fields = {
        "data": "train.jsonl",
        "test_data": "test.jsonl",
        "demos": "demonstrations/train.jsonl",
        "input": "q",
        "target": "solution",
        "answer": "math",
        "cluster": "group",
    }
    setup = {"model": str(base), "task": fields, "split": "validation", "questions": 96}
    arms = {"Trained": {"recipe": "sft", "set": BRIEF | {"validation.max_new_tokens": 2}}}
    plan = plan_of(setup | {"variants": 2, "max_new_tokens": 2}, arms)
    out = tmp_path / "out"
    run_study(plan, out, tmp_path)

    data = load_task(make_task(fields, tmp_path, out / "runs"))
    assert all(" + 1 = " in question.solution for question in data.train)
    (result,) = results_by_arm(plan, out)["Trained"]
    evaluation = stored_evaluation(out, result)
    records = [record for record, _ in sio.compare(evaluation, evaluation).pairs]
    assert {record.key for record in records} == {question.key for question in data.validation}
    assert result.scores.clusters == [record.cluster for record in records]
    assert len(set(result.scores.clusters)) < len(records)


@pytest.mark.slow
def test_a_reranked_arm_shows_the_same_trained_model_only_the_top_item(base, reranker, tmp_path):
    for name, numbers in {"train": range(40), "test": range(40, 46)}.items():
        rows = ({"q": f"{n:02}?", "items": ["aa", "bb"], "answer": "aa"} for n in numbers)
        write_rows(tmp_path / f"{name}.jsonl", rows)
    task = {"data": "train.jsonl", "test_data": "test.jsonl", "input": "q", "reorder": "items"}
    setup = {"model": str(base), "task": task | {"answer": "span"}, "questions": 4, "max_new_tokens": 2}
    trained = {"recipe": "sft", "set": BRIEF | {"validation.max_new_tokens": 2}}
    plan = plan_of(setup, {"All": trained, "Top": trained | {"reranker": reranker}})
    out = tmp_path / "out"
    run_study(plan, out, tmp_path)

    (whole,), (top,) = results_by_arm(plan, out).values()
    assert top.training_tokens == whole.training_tokens
    assert paired_difference("accuracy", [top], [whole]).n == 4
    evaluation = stored_evaluation(out, top)
    for record, _ in sio.compare(evaluation, evaluation).pairs:
        (variant,) = record.variants
        assert ("aa" in variant.prompt) != ("bb" in variant.prompt)


@pytest.mark.slow
def test_every_method_for_few_labels_runs_and_is_given_no_target(base, tmp_path_factory, tmp_path):
    write_rows(tmp_path / "rows.jsonl", review_rows(120))
    encoder = str(tiny.save_encoder(tmp_path_factory.mktemp("encoder")))
    setup = {"model": str(base), "task": {"data": "rows.jsonl"}, "questions": 10}
    arms = {
        "Base": {},
        "Trained": {"recipe": "unlabelled", "set": BRIEF},
        "Vote": {"predict": {"variants": 4, "calibrate": True, "class_mix": "even"}},
        "Clusters": {"classifier": "k-means", "encoder": encoder},
    }
    plan = plan_of(setup | {"few_labels": {"unlabelled_rows": 40}}, arms)
    run_study(plan, tmp_path / "out", tmp_path)
    results = results_by_arm(plan, tmp_path / "out")
    assert [paired_difference("macro_f1", results[name], results["Base"]).n for name in arms] == [10] * 4
    pools = [file.read_text() for file in tmp_path.glob("out/runs/questions/*/*/data.jsonl")]
    assert pools and all(pool.count('"label": ""') == 40 for pool in pools)


def test_draws_share_their_test_rows_and_no_row_has_two_roles(reviews):
    first, second = (split_for_few_labels(Task(data=reviews), 10, 40, draw) for draw in (0, 1))
    assert first.test == second.test and set(first.examples) != set(second.examples)
    assert sorted(question.target for question in first.examples) == ["bad"] * 4 + ["good"] * 4
    assert len({*first.examples, *first.unlabelled, *first.test}) == 8 + 40 + 10


@pytest.mark.slow
def test_hard_distractors_are_the_rerankers_best_that_lack_the_answer(reranker):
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
    model = Reranker(reranker)
    for n, row in enumerate(with_hard_distractors(rows, reranker)):
        without_answer = [passage for passage in passages if not passage.endswith(f"v{n // 2}")]
        best = model.rank(row["question"], without_answer)[:2]
        first, gold, last = row["passages"]
        assert gold == passages[n] and {first, last} == {without_answer[index] for index in best}


def test_a_token_with_a_gradient_counts_twice_and_a_resumed_run_adds_to_its_count(tmp_path):
    embedding = torch.nn.Embedding(2, 2)
    file = tmp_path / "tokens"
    with counting_tokens(file):
        embedding(torch.ones(1, 5, dtype=torch.long))
    with counting_tokens(file), torch.no_grad():
        embedding(torch.ones(1, 3, dtype=torch.long))
    assert file.read_text() == "13"


def test_a_table_has_its_templates_keys_under_its_own(tmp_path):
    file = tmp_path / "plan.toml"
    file.write_text(
        """
        [templates]
        task = { shots = 3, input = "q" }
        short = { recipe = "sft", set = { seed = 1, limit = 2 } }
        [[comparisons]]
        title = "T"
        metrics = ["accuracy"]
        setup = { model = "m", questions = 4, task = { like = "task", shots = 1 }, train_on = [{ like = "task" }] }
        arms = { A = { like = "short", set = { limit = 3 }, seeds = 2 }, B = {} }
        """  # noqa: E501
    )
    jobs = StudyPlan.read(file).named_jobs()
    assert [(name, job.seed) for name, job in jobs] == [("T: A", 0), ("T: B", 0), ("T: A", 1)]
    job = jobs[0][1]
    assert job.setup.task == {"shots": 1, "input": "q"}
    assert job.setup.train_on == ({"shots": 3, "input": "q"},)
    assert job.arm.set == {"seed": 1, "limit": 3}
    assert job.key == StudyJob(setup=job.setup, arm=Arm(recipe="sft", set=job.arm.set)).key


@pytest.mark.parametrize(
    ("arm", "fields", "message"),
    [
        ({"set": {"limit": 1}}, {}, "must name its recipe"),
        ({"classifier": "setfit"}, {}, "go together"),
        ({"predict": {"variants": 4}}, {}, "few_labels"),
        ({}, {"baselines": ["Other"]}, "not an arm"),
        ({}, {"metrics": ["acuracy"]}, "not among the metrics"),
    ],
)
def test_a_mistake_in_the_plan_is_named(arm, fields, message):
    with pytest.raises(UserError, match=message):
        plan_of(ANY_SETUP, {"Arm": arm}, **fields)


def test_a_pattern_that_names_no_job_is_refused(tmp_path):
    with pytest.raises(UserError, match="No job's name has 'Bsae'"):
        run_study(plan_of(ANY_SETUP, {"Base": {}}), tmp_path, None, ["Bsae"])


def test_macro_f1_weighs_each_label_alike():
    # F1 is 6/7 for a, and 0 for b.
    assert mean_of("macro_f1", [labelled("aaab", "aaaa")]) == pytest.approx(3 / 7, abs=1e-5)


@pytest.mark.slow
def test_a_difference_is_paired_by_question_and_by_draw():
    targets = "ab" * 200
    better = "ab" * 180 + "ba" * 20
    worse = "ab" * 160 + "ba" * 40
    runs = [labelled(targets, better), labelled(targets, worse, draw=1)]
    assert paired_difference("macro_f1", runs, [labelled(targets, better)]).value == 0
    difference = paired_difference("macro_f1", runs, [labelled(targets, worse)])
    # They differ on a tenth of 400 rows, so the standard error is 1.5 points.
    assert [difference.value, difference.low, difference.high] == pytest.approx([0.1, 0.07, 0.133], abs=0.005)


@pytest.mark.parametrize(
    "other",
    [
        JobScores(values={"accuracy": [1.0] * 7}),
        JobScores(values={"accuracy": [1.0] * 8}, unit="draw"),
        JobScores(values={"accuracy": [1.0] * 8}, clusters=list("aabbccdd")),
        JobScores(values={"flip_rate": [1.0] * 8}),
    ],
)
def test_results_on_other_questions_are_not_paired(other):
    result = result_of(JobScores(values={"accuracy": [0.0] * 8}))
    assert paired_difference("accuracy", [result], [result_of(other)]) is None


def test_a_table_averages_seeds_and_says_how_a_result_was_measured():
    plan = plan_of(ANY_SETUP, {"Base": {}, "Trained": {"recipe": "sft", "seeds": 2}}, baselines=["Base"])
    results = {}
    for (_, job), right in zip(plan.named_jobs(), (2, 4, 6), strict=True):
        scores = JobScores(values={"accuracy": [1.0] * right + [0.0] * (8 - right)})
        results[job.key] = JobResult(job=job, scores=scores, notes=["old"] if job.seed else [])
    page = as_markdown(plan, results)
    assert "| Trained | 2 | 0.625 | 0.500 | 0.750 |" in page
    assert re.search(r"\| Trained \| \+0\.375 \[\S+, \S+\] \|", page)
    assert "- *Trained.* Another way." in page


@pytest.mark.slow
def test_a_longer_list_keeps_its_passages_and_gains_none_that_holds_the_answer():
    rows = [
        {
            "question": f"{n}?",
            "passages": [f"noise {n}", f"row {n} has v{n % 2}"],
            "answers": [f"v{n % 2}"],
            "gold": 1,
        }
        for n in range(20)
    ]
    for row, longer in zip(rows, with_longer_lists(rows, 16), strict=True):
        assert len(set(longer["passages"])) == 16 and set(row["passages"]) < set(longer["passages"])
        holders = [place for place, text in enumerate(longer["passages"]) if row["answers"][0] in text]
        assert holders == [longer["gold"]]


def test_the_shipped_tables_are_those_of_the_shipped_results(shipped):
    assert as_markdown(*shipped) == (STUDY_DIR / "tables.md").read_text()


def test_every_shipped_result_is_in_the_plan_with_its_notes(shipped):
    plan, results = shipped
    assert set(results) <= {job.key for _, job in plan.named_jobs()}
    assert {note for result in results.values() for note in result.notes} <= set(plan.notes)


@pytest.mark.slow
def test_the_recipe_mawps_trains_and_asks_as_the_math_table_was_measured(shipped, base, tmp_path):
    (tmp_path / "mawps").mkdir()
    for name, numbers in {"train": range(MAWPS_TRAINING_ROWS), "test": range(2000, 2010)}.items():
        rows = ({"question": f"{n}?", "solution": f"The answer is {n}.", "group": n} for n in numbers)
        write_rows(tmp_path / "mawps" / f"{name}.jsonl", rows)
    plan, results = shipped
    (comparison,) = [each for each in plan.comparisons if each.title == "Math: test questions"]
    setup = comparison.setup
    recipe = read_recipe("mawps")
    experiments = Experiments.parse(recipe.pop("reproduce"))
    assert ["Base model", *experiments.methods] == list(comparison.arms)
    assert (recipe["model"], experiments.temperature, experiments.samples) == (setup.model, 0, 1)
    for key in ("questions", "variants", "max_new_tokens", "dtype"):
        assert getattr(experiments, key) == getattr(setup, key)

    task = with_data(Task(**recipe["tasks"][0]), tmp_path, experiments.demonstration_rows)
    ours, studys = load_task(task), load_task(make_task(setup.task, tmp_path, tmp_path / "derived"))
    assert (ours.fingerprint(), ours.task.name) == (studys.fingerprint(), studys.task.name)
    assert [shown.text for shown in ours.demonstration] == [shown.text for shown in studys.demonstration]

    for name, method in experiments.methods.items():
        measured = results[comparison.jobs(name)[0].key]
        today, _ = resolve("sio", task, Task(), recipe, method)
        assert today.dtype == measured.job.training_dtype
        assert_trains_as_measured(today, measured)


def test_the_recipe_judge_has_the_settings_that_were_measured(shipped):
    plan, results = shipped
    (comparison,) = [each for each in plan.comparisons if each.title == "A judge in one call"]
    (job,) = comparison.jobs("`judge`")
    rows = [{"instruction": f"{n}?", "response_a": "a", "response_b": "b", "label": "A"} for n in range(60)]
    task = Task(**job.setup.task | {"data": rows, "test_data": None})
    today, _ = resolve(None, task, Task(), {"model": "any"}, {"use_labels": False})
    assert_trains_as_measured(today, results[job.key])


def assert_trains_as_measured(recipe, measured):
    for section in TRAINING_SECTIONS:
        settings = recipe.model_dump(mode="json")[section]
        keys = settings.keys() & measured.settings[section].keys()
        assert {key: settings[key] for key in keys} == {key: measured.settings[section][key] for key in keys}


@pytest.mark.slow
def test_the_recipes_for_classification_still_have_the_settings_that_were_measured(shipped, base, reviews):
    """If a default changes, pin its former value in the plan or run the jobs again."""
    _, results = shipped
    one_for_each_recipe = {
        (result.job.arm.recipe, result.job.arm.set.get("use_labels")): result
        for result in results.values()
        if result.settings and result.job.setup.max_new_tokens is None
    }
    assert len(one_for_each_recipe) > 5
    for result in one_for_each_recipe.values():
        arm = result.job.arm
        settings = arm.set | {"rollout.iterations": 1}
        today = sio.train(base, recipe=arm.recipe, data=reviews, shots=3, settings=settings, dry_run=True)
        for section in TRAINING_SECTIONS:
            # A setting that was added or removed since is no change.
            keys = (today.settings[section].keys() & result.settings[section].keys()) - {"iterations"}
            measured = {key: result.settings[section][key] for key in keys}
            assert {key: today.settings[section][key] for key in keys} == measured, arm
