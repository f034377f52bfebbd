"""Training on a list of which one item holds the answer: shared lists, the teacher, and the items' tokens."""

import json
import random
from collections import Counter
from dataclasses import replace
from itertools import groupby

import pytest
import torch

import sio
from sio.backends.sampling import LocalSampler, SampledResponse
from sio.data.dataset import load_task
from sio.model.prompt_encoder import PromptEncoder
from sio.model.source import ModelSource
from sio.storage.run import Run, TeacherAnswer
from sio.training.resolve import resolve
from sio.training.shared_lists import share_lists
from sio.training.teacher import Teacher
from sio.training.terms.focus import item_spans
from sio.training.terms.hidden import HiddenSi

import tiny
from conftest import log, weights, write_rows

SMALL = {
    "rollout": {"iterations": 3, "questions": 4, "max_new_tokens": 6},
    "validation": {"questions": 2, "variants": 2, "max_new_tokens": 3},
}
LIST_FIRST = "{% for p in passages %}({{ loop.index }}) {{ p }}; {% endfor %}{{ question }}"


def rows(count=60, size=3):
    for n in range(count):
        passages = [f"t{n // 3} k{n} is v{n}", *(f"no{n} {m}" for m in range(size - 1))]
        random.Random(n).shuffle(passages)
        gold = next(place for place, text in enumerate(passages) if text.startswith("t"))
        yield {"question": f"k{n} of t{n // 3}?", "passages": passages, "answer": f"v{n}", "gold": gold}


def task_of(folder, written, **fields):
    fields = fields if "template" in fields else fields | {"input": "question"}
    data = write_rows(folder / "rows.jsonl", written)
    return sio.Task(data=data, reorder="passages", target="answer", answer="span", **fields)


def everything(task):
    data = load_task(task)
    return [*data.train, *data.validation, *data.test]


@pytest.fixture
def task(tmp_path):
    return task_of(tmp_path, rows())


@pytest.fixture
def finds_the_item(monkeypatch):
    """A teacher that picks as a trained model would. Returns the questions that it has read."""
    read = []

    def ask(self, prompt_encoder, questions):
        read.extend(questions)
        items = [next(n for n, text in enumerate(q.items) if text.startswith("t")) for q in questions]
        answers = [q.items[n].split()[-1] for q, n in zip(questions, items, strict=True)]
        return [TeacherAnswer(item=n, response=answer) for n, answer in zip(items, answers, strict=True)]

    monkeypatch.setattr(Teacher, "_ask", ask)
    return read


def test_lists_grow_in_turn_and_hold_as_many_more_questions(tmp_path):
    questions = everything(task_of(tmp_path, rows(42), right_item="gold"))
    shared = share_lists(questions, 2, random.Random(0), growths=(4, 2, 1))
    lists = [list(group) for _, group in groupby(shared, key=lambda question: question.items)]
    assert [(len(group), len(group[0].items)) for group in lists] == [(8, 12), (4, 6), (2, 3)] * 3
    assert sorted(question.key for question in shared) == sorted(question.key for question in questions)
    for question in shared:
        holders = [place for place, item in enumerate(question.items) if item.endswith(f" {question.target}")]
        assert holders == [question.right_item]


@pytest.mark.parametrize("size", [3, 5])
@pytest.mark.parametrize("fields", [{}, {"template": LIST_FIRST}])
def test_questions_share_a_list_that_answers_each_of_them_once(tmp_path, size, fields):
    questions = everything(task_of(tmp_path, rows(size=size), **fields))
    shared = share_lists(questions, 3, random.Random(0))
    assert Counter(q.key for q in shared) == Counter(q.key for q in questions)
    for start in range(0, len(shared), 3):
        group = shared[start : start + 3]
        assert len({q.items for q in group}) == 1
        for q in group:
            assert len(set(q.items)) == size and q.text == q.arrange(range(size))
            assert [q.target == text.split()[-1] for text in q.items] == [
                n == q.right_item for n in range(size)
            ]
            assert sorted(q.items, key=q.text.index) == list(q.items)
    assert len({q.right_item for q in shared}) == size


def test_questions_that_share_a_list_share_its_orders(base, task):
    prompt_encoder = PromptEncoder(ModelSource(base), load_task(task))
    shared = share_lists(prompt_encoder.data.train, 3, random.Random(0))[:12]
    batch = [prompt_encoder.tokenize_question(question, 2, 4, "draw") for question in shared]
    assert len({prompt.variant.question.text.rpartition("\n")[0] for p in batch for prompt in p.prompts}) == 8
    for tokenized, common in zip(batch, HiddenSi().prepare(tiny.policy("llama"), batch, 99), strict=True):
        one, other = tokenized.ids
        assert one[-common.tokens :] == other[-common.tokens :]
        assert one[-common.tokens - 1] != other[-common.tokens - 1]
        assert tokenized.question.text.rpartition("\n")[2] in prompt_encoder.tokenizer.decode(
            one[-common.tokens :]
        )


def test_questions_with_one_answer_never_share_a_list(tmp_path):
    same = [row | {"answer": "is"} for row in rows()]
    assert all(
        q.origin is None for q in share_lists(everything(task_of(tmp_path, same)), 3, random.Random(0))
    )


def test_where_no_item_answers_alone_questions_with_the_same_items_share_one_order(tmp_path):
    def facts(n):
        return random.Random(n).sample([f"s{n // 5} fact {m}" for m in range(6)], 6)

    written = [{"question": f"q{n}?", "passages": facts(n), "answer": "so"} for n in range(50)]
    questions = everything(task_of(tmp_path, written))
    shared, by_key = share_lists(questions, 3, random.Random(0)), {q.key: q for q in questions}
    assert Counter(q.key for q in shared) == Counter(q.key for q in questions)
    assert all(sorted(q.items) == sorted(by_key[q.key].items) and q.right_item is None for q in shared)
    assert Counter(len(list(run)) for _, run in groupby(q.items for q in shared)) == {3: 10, 2: 10}
    assert {q.items for q in shared}.isdisjoint(q.items for q in share_lists(questions, 3, random.Random(1)))


def test_a_question_that_comes_before_its_list_keeps_its_own(tmp_path):
    questions = everything(task_of(tmp_path, rows(), template="{{ question }} {{ passages | join(' ') }}"))
    assert set(share_lists(questions, 3, random.Random(0))) == set(questions)


@pytest.mark.parametrize("in_step", [False, True])
def test_objects_keep_their_shape_in_a_shared_list(tmp_path, in_step):
    def shaped(texts):
        return {"title": texts, "n": [1] * 3} if in_step else [{"title": text, "n": 1} for text in texts]

    titles = "passages.title" if in_step else "passages | map(attribute='title')"
    written = [row | {"passages": shaped(row["passages"])} for row in rows()]
    questions = everything(
        task_of(tmp_path, written, template="{{ " + titles + " | join('|') }} {{ question }}")
    )
    for q in share_lists(questions, 3, random.Random(0)):
        assert q.origin and q.text.startswith("|".join(json.loads(item)["title"] for item in q.items))


@pytest.mark.parametrize("fields", [{}, {"template": LIST_FIRST}, {"shots": 1}])
def test_an_items_tokens_are_found_in_every_order(base, tmp_path, fields):
    words = [{"question": f"q{n}", "passages": ["ab1", "cd22", "ef333"], "answer": "cd22"} for n in range(30)]
    prompt_encoder = PromptEncoder(ModelSource(base), load_task(task_of(tmp_path, words, **fields)))
    for prompt in prompt_encoder.tokenize_question(
        replace(prompt_encoder.data.train[0], right_item=1), 3, 4, "draw"
    ).prompts:
        texts = [
            prompt_encoder.tokenizer.decode(prompt.ids[a:b]).strip()
            for a, b in item_spans(prompt_encoder, prompt)
        ]
        assert texts[0] == "cd22" and sorted(texts) == ["ab1", "cd22", "ef333"]


def test_a_noisy_variant_is_not_watched(base, tmp_path):
    wordy = [row | {"question": row["question"] + " say which"} for row in rows()]
    prompt_encoder = PromptEncoder(ModelSource(base), load_task(task_of(tmp_path, wordy, noise="items,case")))
    prompts = prompt_encoder.tokenize_question(prompt_encoder.data.train[0], 12, 4, "draw").prompts
    plain = [prompt.variant.question.text.islower() for prompt in prompts]
    assert [item_spans(prompt_encoder, prompt) is not None for prompt in prompts] == plain and not all(plain)


@pytest.mark.slow
def test_orders_are_compared_only_in_the_second_half(base, task, tmp_path, finds_the_item):
    settings = SMALL | {"rollout.iterations": 4, "objective.hidden_si": 5}
    steps = log(sio.train(base, task=task, settings=settings, out=tmp_path / "run").folder, "step")
    assert [step.get("hidden_si", 0) > 0 for step in steps] == ["si" in step for step in steps]
    assert ["si" in step for step in steps] == [False, False, True, True]


def test_the_defaults(base, task, tmp_path):
    def recipe(task, **settings):
        return resolve(None, task, sio.Task(), {"model": str(base)} | settings)[0]

    assert recipe(task) == resolve("focused", task, sio.Task(), {"model": str(base)})[0]
    assert recipe(task, use_labels=False) == resolve("self-taught", task, sio.Task(), {"model": str(base)})[0]
    assert recipe(task, objective={"di": 2}).needs_teacher
    fixed = task_of(tmp_path, rows(), template="{{ passages[0] }} {{ passages[2] }} {{ question }}")
    assert not recipe(fixed).needs_teacher
    with pytest.raises(sio.UserError, match="list of any length"):
        resolve("self-taught", fixed, sio.Task(), {"model": str(base)})


@pytest.mark.slow
def test_the_teacher_reads_as_the_plain_model_does(base, tmp_path, monkeypatch):
    # Every item has the teacher's one answer in it, so that each answer is usable.
    written = [row | {"passages": [f"is {text}" for text in row["passages"]]} for row in rows()]
    task = task_of(tmp_path, written)
    asked = []

    def sample(self, requests, prompt_encoder, most, **_):
        asked.extend(prompt_encoder.tokenizer.decode(request.prompt) for request in requests)
        return [[SampledResponse(prompt_encoder.response('is." And so'), True)] for _ in requests]

    monkeypatch.setattr(LocalSampler, "sample", sample)
    run = sio.train(base, task=task, no_labels=True, settings=SMALL, out=tmp_path / "run").folder
    (readings,) = json.loads((run / "readings.json").read_text())["by_task"].values()
    assert sorted(readings) == Run(run).manifest.trained_on
    model = tiny.model("llama")
    tokenizer = tiny.tokenizer()
    prompt_encoder = PromptEncoder(ModelSource(base), load_task(task))
    for question in (q for q in prompt_encoder.data.train if q.key in readings):
        text = question.row["question"]
        prompt = prompt_encoder.tokenize_question(question, 1, 4).prompts[0].text

        def likelihood(item, text=text, prompt=prompt, question=question):
            head, tail = prompt.split(question.text)
            ids = tokenizer(f"{head}{item}\n\n{text}{tail}", add_special_tokens=False).input_ids
            count = len(ids) - len(tokenizer(head + item, add_special_tokens=False).input_ids)
            log_probs = model(torch.tensor([ids])).logits[0, -count - 1 : -1].log_softmax(-1)
            return log_probs[range(count), ids[-count:]].sum()

        item = max(question.items, key=likelihood)
        assert readings[question.key] == {"item": question.items.index(item), "response": "is"}
        assert prompt.replace(question.text, f"[1] {item}\n\n{text}") + 'The answer is "' in asked


@pytest.mark.slow
def test_without_labels_a_right_teacher_gives_the_labelled_runs_weights(base, task, tmp_path, finds_the_item):
    labelled = sio.train(base, task=task, settings=SMALL, out=tmp_path / "a").folder
    finds_the_item.clear()
    taught = sio.train(base, task=task, no_labels=True, settings=SMALL, out=tmp_path / "b").folder
    assert {(q.target, q.right_item, q.accepted) for q in finds_the_item} == {(None, None, ())}
    assert all(line["focus"] > 0 for line in log(taught, "step"))
    torch.testing.assert_close(weights(labelled), weights(taught), rtol=0, atol=0)


@pytest.mark.slow
def test_a_stopped_run_resumes_without_reading_again(base, task, tmp_path, finds_the_item, monkeypatch):
    whole = sio.train(base, task=task, no_labels=True, settings=SMALL, out=tmp_path / "a").folder
    clip, calls = torch.nn.utils.clip_grad_norm_, iter(range(99))

    def stopping(*arguments):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return clip(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.utils, "clip_grad_norm_", stopping)
        with pytest.raises(KeyboardInterrupt):
            sio.train(base, task=task, no_labels=True, settings=SMALL, out=tmp_path / "b")
    finds_the_item.clear()
    resumed = sio.train(base, task=task, no_labels=True, settings=SMALL, out=tmp_path / "b").folder
    assert not finds_the_item
    torch.testing.assert_close(weights(whole), weights(resumed), rtol=0, atol=0)


@pytest.mark.slow
def test_where_no_item_answers_alone_the_lists_stay_as_they_are(base, tmp_path, finds_the_item, caplog):
    two_steps = [
        {key: row[key] for key in ("question", "passages")} | {"answer": f"no{n}"}
        for n, row in enumerate(rows())
    ]
    task = task_of(tmp_path, two_steps)
    run = sio.train(base, task=task, settings=SMALL, out=tmp_path / "run").folder
    assert "in 0 of 12 questions" in caplog.text
    assert not any("focus" in line for line in log(run, "step"))


@pytest.mark.slow
def test_a_model_whose_attention_cannot_be_read_stops_and_names_the_way_on(task, tmp_path, finds_the_item):
    options = {"model": tiny.save(tmp_path / "base", "lfm2"), "task": task, "out": tmp_path / "run"}
    with pytest.raises(sio.UserError, match=r"train without: --set objective\.focus=0\.$"):
        sio.train(**options, settings=SMALL)
    run = sio.train(**options, settings=SMALL | {"objective": {"focus": 0}})
    assert len(log(run.folder, "step")) == 3
    assert log(run.folder, "step")[-1]["hidden_si"] > 0


def bridges():
    """The answer is in an item that is found only through another."""
    for n in range(60):
        passages = [f"Zorvan{n} directed the film Quiet{n}.", f"Zorvan{n} was born in Town{n}.", "It rains."]
        question = f"Where was the man who directed Quiet{n} born, in which town{n}?"
        yield {"question": question, "passages": passages, "answer": f"Town{n}"}


def comparisons():
    for n in range(60):
        passages = [f"Lake Arno{n} is 4 m deep.", f"Mount Besk{n} is 9 m high.", "It rains."]
        yield {
            "question": f"Is Lake Arno{n} or Mount Besk{n} larger?",
            "passages": passages,
            "answer": "Besk",
        }


def deductions():
    for n in range(60):
        passages = [f"Emily{n} is a sheep.", "Sheep are afraid of mice.", "Cats are afraid of wolves."]
        yield {"question": f"What is Emily{n} afraid of?", "passages": passages, "answer": "mice"}


@pytest.mark.parametrize("two_items", [bridges, comparisons, deductions])
def test_without_labels_questions_that_need_two_items_are_refused_before_any_work(tmp_path, two_items):
    task = task_of(tmp_path, two_items())
    with pytest.raises(sio.UserError, match="seems to need both"):
        sio.train("never-loaded", task=task, no_labels=True, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert resolve(None, task, sio.Task(), {"model": "any"})[0].needs_teacher
    assert not resolve("sio", task, sio.Task(), {"model": "any", "use_labels": False})[0].needs_teacher


def test_distractors_that_share_the_questions_words_do_not_make_it_need_two_items(tmp_path):
    def row(n):
        passages = [f"Zorvan{n} directed the film Quiet{n}.", "Nobody directed the film Loud.", "Which one?"]
        return {
            "question": f"Which man directed the film Quiet{n}?",
            "passages": passages,
            "answer": "Zorvan",
        }

    task = task_of(tmp_path, map(row, range(100)))
    assert resolve(None, task, sio.Task(), {"model": "any", "use_labels": False})[0].self_taught


@pytest.mark.parametrize("unusable", [None, "", "not in the item", "of"])
def test_a_teacher_whose_answers_are_mostly_unusable_stops_and_frees_the_folder(
    base, task, tmp_path, finds_the_item, monkeypatch, unusable
):
    ask = Teacher._ask

    def mostly_unusable(*arguments):
        answers = ask(*arguments)
        return answers[:5] + [TeacherAnswer(item=answer.item, response=unusable) for answer in answers[5:]]

    monkeypatch.setattr(Teacher, "_ask", mostly_unusable)
    with pytest.raises(sio.UserError, match="only 5 of its 12 answers are usable"):
        sio.train(base, task=task, no_labels=True, settings=SMALL, out=tmp_path / "run")
    assert [path.name for path in (tmp_path / "run").glob("[!.]*")] == []


def test_a_hopeless_teacher_is_stopped_before_it_reads_every_question(base, tmp_path, monkeypatch):
    asked = []

    def ask(self, prompt_encoder, questions):
        asked.extend(questions)
        return [TeacherAnswer(item=0, response=None) for _ in questions]

    monkeypatch.setattr(Teacher, "_ask", ask)
    options = {"task": task_of(tmp_path, rows(200)), "settings": SMALL | {"rollout.iterations": 30}}
    with pytest.raises(sio.UserError, match="only 0 of its 64"):
        sio.train(base, **options, no_labels=True, out=tmp_path / "run")
    assert len(asked) == 64
