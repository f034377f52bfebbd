import json
import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sio
from sio import UserError
from sio.backends.local import LocalModel
from sio.backends.sampling import LocalSampler
from sio.model.packed import backbone
from sio.model.packed.prefix_cache import PrefixCache
from sio.model.settings import MemoryConfig, SamplerConfig
from sio.model.source import ModelSource
from sio.reports.pages import write_evaluation_report
from sio.storage.run import Run

import tiny
from conftest import review_rows, write_rows
from oracle import jsd, log_prob

GENERATION = {"shots": 2, "variants": 2, "samples": 3, "temperature": 1.0, "max_new_tokens": 12, "limit": 4}


def test_choice_records_match_plain_transformers_on_the_recorded_prompts(base, reviews, tmp_path):
    sio.evaluate(base, data=reviews, shots=3, limit=3, dtype="float32", out=tmp_path)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)

    divergences = []
    for line in (tmp_path / "records.jsonl").read_text().splitlines():
        variants = json.loads(line)["variants"]
        q = torch.tensor(
            [[log_prob(model, tokenizer, v["prompt"], label) for label in ("bad", "good")] for v in variants]
        ).softmax(1)
        assert [v["answers"] for v in variants] == [[("bad", "good")[index]] for index in q.argmax(1)]
        divergences.append(jsd(q.double()).item())
    stored = json.loads((tmp_path / "metrics.json").read_text())
    assert (stored["format"], stored["questions"], len(variants)) == (2, 3, 4)
    assert stored["metrics"]["self_inconsistency"]["value"] == pytest.approx(sum(divergences) / 3, abs=1e-6)
    assert stored["metrics"]["cut_off_share"] == {"value": None, "low": None, "high": None}


def test_a_question_is_measured_the_same_alone_as_among_others(base, sums):
    alone, among = (
        sio.evaluate(base, data=sums, dtype="float32", **GENERATION | {"limit": n}).records[0] for n in (1, 4)
    )
    assert alone.variants == among.variants
    assert alone.self_inconsistency == pytest.approx(among.self_inconsistency, abs=1e-6)
    assert len({tuple(ids) for variant in alone.variants for ids in variant.response_ids}) == 6


def test_responses_from_scores_the_other_evaluations_text(base, sums, tmp_path):
    def divergence(**changes):
        return (
            sio.evaluate(base, data=sums, dtype="float32", **GENERATION | changes)
            .metrics["self_inconsistency"]
            .value
        )

    first, cold = divergence(out=tmp_path), divergence(temperature=0.1)
    assert cold != pytest.approx(first)
    assert divergence(temperature=0.1, responses_from=tmp_path, out=tmp_path / "b") == pytest.approx(first)
    own = sio.compare(tmp_path, tmp_path / "b").metrics["own_self_inconsistency"]
    assert (own.before.value, own.after.value) == pytest.approx((first, cold))
    with pytest.raises(UserError, match="has no responses"):
        divergence(limit=5, responses_from=tmp_path)


def test_the_control_is_fresh_samples_of_the_first_prompt(base, sums, monkeypatch):
    asked, sample = [], LocalSampler.sample
    monkeypatch.setattr(
        LocalSampler,
        "sample",
        lambda self, r, *rest, **named: asked.extend(r) or sample(self, r, *rest, **named),
    )
    options = GENERATION | {"data": sums, "limit": 1, "variants": 3, "shots": 3, "answer": "text"}
    evaluation = sio.evaluate(base, **options)
    assert [request.prompt == asked[0].prompt for request in asked[::3]] == [True, False, False, True, True]
    assert len({seed for request in asked for seed in request.seeds}) == 15
    assert set(evaluation.controls) == {
        "disagreement",
        "flip_rate",
        "accuracy_difference",
        "jaccard_distance",
    }
    without = sio.evaluate(base, **options, controls=False)
    assert not without.controls and without.records[0].variants == evaluation.records[0].variants


@pytest.fixture
def letters(tmp_path):
    """Labels of one token each, so that a random model does not always pick the shorter."""
    return write_rows(tmp_path / "letters.jsonl", [row | {"label": row["label"][0]} for row in review_rows()])


def test_reliance_is_the_probability_that_moves_when_labels_are_swapped(base, letters):
    records, swap = sio.evaluate(base, data=letters, shots=3, limit=3).records, {"g": "b", "b": "g"}
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    for record in records:
        prompt = record.variants[0].prompt
        swapped = re.sub(r"(?<=assistant\n)[gb]", lambda label: swap[label[0]], prompt)
        good = [
            torch.tensor([log_prob(model, tokenizer, text, label) for label in swap]).softmax(0)[0].item()
            for text in (prompt, swapped)
        ]
        assert record.demonstration_reliance == pytest.approx(abs(good[0] - good[1]), abs=1e-5)
    assert max(record.demonstration_reliance for record in records) > 1e-3


def test_a_model_that_cannot_see_its_demonstrations_is_called_out(sums, tmp_path):
    # Two layers with a window of 5 see less than the question.
    evaluation = sio.evaluate(tiny.save(tmp_path, "mistral"), data=sums, **GENERATION)
    assert evaluation.metrics["demonstration_reliance"].value < 1e-5
    assert any("ignores them" in warning for warning in evaluation.warnings)


@pytest.mark.parametrize("kind", ["choice", "generation"])
def test_the_numeric_floor_is_far_below_a_real_effect(base, letters, kind):
    metrics = sio.evaluate(base, data=letters, kind=kind, **GENERATION).metrics
    assert 0 <= metrics["numeric_floor"].value < 1e-6 < metrics["self_inconsistency"].value / 10


def test_fixed_demonstrations_report_the_users_own_order(base, reviews, tmp_path, cli):
    demos = write_rows(
        tmp_path / "demos.jsonl", [{"text": t, "label": ["good", "bad"][t > "b"]} for t in "cab"]
    )
    code, output = cli(
        "eval", f"--model={base}", f"--data={reviews}", f"--demos={demos}", f"--out={tmp_path / 'out'}"
    )
    orders = json.loads((tmp_path / "out" / "metrics.json").read_text())["orders"]
    assert orders["scored"]["yours"]["order"] == [0, 1, 2] and len(orders["pull"]) == 3
    assert code == 0 and all(
        "Worst" in text and "Spread" in text
        for text in (output, (tmp_path / "out" / "report.html").read_text())
    )


def test_a_cut_short_evaluation_resumes_and_another_is_not_overwritten(base, reviews, tmp_path):
    options = {"data": reviews, "shots": 3, "limit": 12, "out": tmp_path}
    whole = sio.evaluate(base, **options)
    lines = (tmp_path / "records.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "records.jsonl").write_text("".join(lines[:8]) + lines[8][:50])
    (tmp_path / "metrics.json").unlink()
    assert sio.evaluate(base, **options).records == whole.records
    with pytest.raises(UserError, match="seed was 0 and is now 1"):
        sio.evaluate(base, **options, seed=1)
    assert (tmp_path / "records.jsonl").read_text() == "".join(lines)
    assert sio.evaluate(base, **options, seed=1, overwrite=True).records != whole.records


@pytest.mark.slow
def test_a_run_brings_its_task_and_leaves_out_what_it_trained_on(base, run, reviews):
    assert (
        sio.evaluate(run, dry_run=True).examples
        == sio.evaluate(base, data=reviews, shots=3, dry_run=True).examples
    )
    demos = write_rows(reviews.with_name("demos.jsonl"), [{"text": t, "label": "bad"} for t in "abc"])
    before, after = (sio.evaluate(model, test_data=reviews, demos=demos, variants=2) for model in (base, run))
    assert len(before.records) - len(after.records) == 16
    assert len(sio.compare(before, after).pairs) == len(after.records)


def test_a_run_on_other_data_does_not_force_its_labels_on_it(run, tmp_path):
    rows = [{"text": f"s {n}", "label": ["north", "south"][n % 2]} for n in range(60)]
    task = sio.evaluate(run, data=write_rows(tmp_path / "a.jsonl", rows), dry_run=True).settings["task"]
    assert (task["labels"], task["shots"]) == (["north", "south"], 3)


def test_compare_refuses_what_is_not_comparable(base, reviews):
    options = {"data": reviews, "shots": 3, "limit": 5}
    with pytest.raises(UserError, match="--variants"):
        sio.compare(sio.evaluate(base, **options), sio.evaluate(base, **options, variants=3))


def test_a_dry_run_loads_no_weights(base, reviews, tmp_path):
    shutil.copytree(base, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    plan = sio.evaluate(tmp_path / "model", data=reviews, limit=5, dry_run=True)
    assert (plan.questions, plan.prompts, len(set(plan.examples))) == (5, 20, 2)
    assert sio.train(tmp_path / "model", data=reviews, limit=20, dry_run=True).questions == 32
    with pytest.raises(UserError, match="Cannot load the model"):
        ModelSource(tmp_path / "model").policy(torch.device("cpu"), torch.float32)


def test_users_text_stays_text_in_reports(base, tmp_path):
    rows = [{"text": f"<img src=x> {row['text']}", "label": f"<u>{row['label']}"} for row in review_rows()]
    steady = sio.evaluate(base, data=write_rows(tmp_path / "<u>.jsonl", rows), shots=3, limit=2)
    for record in steady.records:  # a flipped question is shown with its text and answers
        record.variants[0].answers, record.variants[1].answers = ["<u>good"], ["<u>bad"]
    write_evaluation_report(tmp_path / "report.html", steady)
    sio.compare(steady, steady, out=tmp_path / "both")
    for page in (tmp_path, tmp_path / "both"):
        html = (page / "report.html").read_text()
        assert "&lt;img src=x&gt;" in html and "&lt;u&gt;good" in html
        assert not any(text in html for text in ("<img src=x", "<u>", "http://", "https://"))


def test_a_trained_run_is_audited_with_its_adapters_folded_in(run):
    source = Run(run).source()
    folded = LocalModel.of(source, "cpu", "float32", MemoryConfig(), SamplerConfig()).policy
    assert not any("lora" in name or "parametriz" in name for name, _ in folded.model.named_parameters())
    case = [(5, 6, 7), (5, 8)], [(9, 10), (11,)], 100
    expected = tiny.label_log_probs(source.policy(torch.device("cpu"), torch.float32), *case)
    torch.testing.assert_close(tiny.label_log_probs(folded, *case), expected, atol=1e-4, rtol=0)


def test_long_prompts_are_asked_in_batches_that_fit_a_cpus_memory(base, monkeypatch):
    rows = [
        {"question": f"Which is {n}?", "passages": [f"{n} is so {word} " * 5 for word in "ab"]}
        for n in range(8)
    ]
    options = {"test_data": rows, "reorder": "passages", "answer": "span", "max_new_tokens": 3}
    sizes = []
    build = PrefixCache.__init__

    def measured(cache, model, prompts):
        build(cache, model, prompts)
        sizes.append(sum(tensor.nbytes for tensor in cache.past.values()))

    monkeypatch.setattr(PrefixCache, "__init__", measured)
    at_once = sio.evaluate(base, **options)
    budget = max(sizes) // 2
    sizes.clear()
    monkeypatch.setattr(backbone, "_CPU_CACHE_BYTES", budget)
    in_batches = sio.evaluate(base, **options)

    def responses(evaluation):
        return [variant.responses for record in evaluation.records for variant in record.variants]

    assert max(sizes) <= budget and responses(in_batches) == responses(at_once)
