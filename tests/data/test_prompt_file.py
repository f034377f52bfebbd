"""`--prompt`: what reaches a server and a chat template is what the file says."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import sio
from sio import Task, UserError
from sio.data.dataset import load_task
from sio.data.prompt.placeholders import as_jinja
from sio.data.prompt.writing import prompt_content, write_prompt
from sio.data.questions.templates import render
from sio.storage.run import Run

import tiny
from conftest import QUICK, review_rows, weights, write_rows
from scripted import audit

VERBATIM = tiny.CHAT_TEMPLATE.replace(" | trim", "")
SYSTEM = {"role": "system", "content": " Say good or bad.\r\n\n"}
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {}}}


def user(content, **more):
    return {"role": "user", "content": content, **more}


def pairs(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


DEMOS = pairs("  {{ fine }} {% x\n", "good", '{"a": {"b": 1}}', "bad ", "same", "good", "same", "good")
PROMPT = [SYSTEM, *DEMOS]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """As they come from production: no targets, and a column that could be taken for one."""
    made = [{"id": n, "channel": "ab"[n % 2], "text": r["text"]} for n, r in enumerate(review_rows(80))]
    return write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", made)


def saved(folder, content, **options):
    (folder / "prompt.json").write_text(json.dumps(content), **options)
    return folder / "prompt.json"


def sent(prompt, rows, **options):
    """The requests for one question, the first variant first; its cell; and the evaluation."""
    bodies = []
    options = {"limit": 1, "concurrency": 1, "variants": 3} | options
    evaluation = audit(lambda body: bodies.append(body) or "good", prompt=prompt, data=rows, **options)
    question = evaluation.records[0].question
    return bodies, max((r["text"] for r in review_rows() if r["text"] in question), key=len), evaluation


def test_a_server_gets_the_file_and_then_its_demonstrations_in_other_orders(rows, tmp_path):
    bodies, text, evaluation = sent(saved(tmp_path, PROMPT, encoding="utf-8-sig"), rows)
    assert bodies[0]["messages"] == [*PROMPT, user(text)]
    for body, variant in zip(bodies, evaluation.records[0].variants, strict=True):
        moved = [message for n in variant.order for message in DEMOS[2 * n : 2 * n + 2]]
        assert body["messages"] == [SYSTEM, *moved, user(text)]
    task = evaluation.identity.task
    assert (task.labels, task.target, task.shots) == (("bad", "good"), None, 4)
    assert len({json.dumps(body["messages"]) for body in bodies}) == 3


def test_parts_names_and_other_messages_stay_as_they_are(rows):
    cached = [{"type": "text", "text": "Rules.", "cache_control": {"type": "ephemeral"}}]
    head = [{"role": "developer", "content": cached}, user("First, read this.")]
    demos = [user(parts("a", "b"), name="example"), *pairs("", parts("good"), "c", "bad")[1:]]
    reminder = {"role": "system", "content": "One word: good or bad."}
    prompt = [*head, *demos, reminder, user(parts("Ticket:", "<{{text}}>\n", "Go."))]
    bodies, text, _ = sent(prompt, rows, variants=2)
    asked = user(parts("Ticket:", f"<{text}>\n", "Go."))
    assert bodies[0]["messages"] == [*head, *demos, reminder, asked]
    assert bodies[1]["messages"] == [*head, *demos[2:], *demos[:2], reminder, asked]


@pytest.mark.parametrize(
    "body",
    [
        {"system": SYSTEM["content"], "messages": DEMOS},
        {"instructions": SYSTEM["content"], "input": DEMOS},
        {
            "messages": [turn | {"role": turn["role"].replace("user", "Human")} for turn in PROMPT],
            "tools": None,
        },
    ],
)
def test_other_apis_shapes_are_the_same_prompt_and_are_written_back_in_their_own(rows, body):
    bodies, text, evaluation = sent(body, rows)
    assert bodies[0]["messages"] == [*PROMPT, user(text)]
    task = evaluation.identity.task
    assert prompt_content(task) == body
    best = prompt_content(task, evaluation.records[0].variants[2].order)
    assert list(best) == list(body) and sent(best, rows)[0][0]["messages"] == bodies[2]["messages"]


@pytest.mark.slow
def test_a_requests_fields_are_sent_or_named(rows, base):
    kept = {"tools": [TOOL], "response_format": {"type": "text"}, "top_p": 0.9, "stop": ["\n"], "seed": 7}
    kept |= {"temperature": 0.3, "max_completion_tokens": 9}
    body = {"model": "theirs", "messages": PROMPT, "stream": True, "n": 2, **kept}
    bodies, _, evaluation = sent(body, rows)
    assert all(request.items() >= (kept | {"model": "scripted"}).items() for request in bodies)
    assert not bodies[0].keys() & {"stream", "n", "max_tokens"}
    assert "These fields of the prompt are not sent to the server: n, stream." in evaluation.warnings
    assert sent(body, rows, temperature=0)[0][0]["temperature"] == 0
    local = sio.evaluate(base, prompt=body, data=rows, limit=2)
    assert any(
        text.endswith("here: n, stream, response_format, top_p, stop, seed.") for text in local.warnings
    )
    assert "look_up" in local.records[0].variants[0].prompt


@pytest.mark.slow
@pytest.mark.parametrize("template", [VERBATIM, tiny.CHAT_TEMPLATE, "{{ mood }}" + VERBATIM])
def test_a_chat_template_gets_the_file(rows, tmp_path, template):
    model = tiny.save(tmp_path, chat_template=template)
    last = '\n{{ channel }} {#1} {{"a": 1}}\r\n{{ text }}\n'
    body = {"messages": [SYSTEM | {"role": "developer"}, *DEMOS, user(last)]}
    body["chat_template_kwargs"] = {"mood": "calm"}
    record = sio.evaluate(model, prompt=body, data=rows, limit=1, controls=False).records[0]
    row = next(
        r for r in map(json.loads, rows.read_text().splitlines()) if f"\n{r['text']}" in record.question
    )
    filled = last.replace("{{ channel }}", row["channel"]).replace("{{ text }}", row["text"])
    assert record.variants[0].prompt == AutoTokenizer.from_pretrained(model).apply_chat_template(
        [*PROMPT, user(filled)], tokenize=False, add_generation_prompt=True, mood="calm"
    )


@pytest.mark.slow
def test_a_template_without_a_system_role_gets_a_warning(rows, tmp_path):
    model = tiny.save(
        tmp_path, chat_template=VERBATIM.replace("messages %}", "messages if m.role != 'system' %}")
    )
    prompt = [*PROMPT, {"role": "system", "content": "Remember."}]
    evaluation = sio.evaluate(model, prompt=prompt, data=rows, limit=1, controls=False)
    text = evaluation.records[0].variants[0].prompt
    assert "<turn>user\n Say good" in text and "<turn>user\nRemember.\n\n" in text
    assert any("cannot be given as it is written" in warning for warning in evaluation.warnings)


@given(*[st.text("{}%#\r\n \\:", max_size=8).filter(lambda text: "#}" not in text)] * 2)
def test_a_template_changes_nothing_but_its_placeholder(before, after):
    assert render(as_jinja(before + "{{ two words }}" + after), {"two words": "x"}, "") == f"{before}x{after}"


def test_a_placeholder_is_any_columns_name_or_the_input_or_jinja(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"the-text": "a", "facts": ["x", "y"]}])

    def text(template, **flags):
        return load_task(Task.of(prompt=[user(template)], test_data=rows, **flags)).test[0].text

    assert text("<{{the-text}}>") == text("<{{ ticket }}>", input="the-text") == "<a>"
    assert text("{% for f in facts %}- {{ f | upper }}\n{% endfor %}", reorder="facts") == "- X\n- Y\n"


@pytest.mark.parametrize(
    ("system", "answers", "answer_kind"),
    [
        ("Is it yes, no or maybe?", ["yes", "no", "maybe"], "label"),
        ("Route it.", ["a_1", "b", "c", "d", "a_1"], "label"),
        ("Name the capital.", ["Paris", "Rome", "Oslo"], "text"),
        ("Add.", ["4", "7", "4", "12"], "math"),
        ("Extract.", ['{"a": 1}', '{"a": 1}', '{"a": 2}'], "json"),
    ],
)
def test_the_demonstrations_tell_the_kind_of_task(rows, tmp_path, system, answers, answer_kind):
    demos = pairs(*(text for n, answer in enumerate(answers) for text in (f"q{n}", answer)))
    data = load_task(Task.of(prompt=[SYSTEM | {"content": system}, *demos], data=rows))
    assert data.task.answer == answer_kind and set(data.task.labels or answers) == set(answers)
    assert len(data.train + data.validation + data.test) == 80
    assert load_task(Task.parse(data.task.model_dump(mode="json"))).task == data.task
    file = write_rows(
        tmp_path / "demos.jsonl", [{"text": f"q{n}", "label": a} for n, a in enumerate(answers)]
    )
    assert load_task(Task.of(demos=file, system=system, data=rows)).task.answer == answer_kind


def test_targets_are_found_by_their_values_and_take_the_prompts_spelling(rows, tmp_path):
    made = [{"text": r["text"], "category": "x", "mood": r["label"].upper()} for r in review_rows(40)]
    made += [
        {"text": "same", "mood": "GOOD"},
        {"text": "new", "mood": "odd"},
        {"text": "newer", "mood": "odd"},
    ]
    data = load_task(Task.of(prompt=PROMPT, data=rows, test_data=write_rows(tmp_path / "t.jsonl", made)))
    assert (data.task.target, data.task.labels) == ("mood", ("bad", "good", "odd"))
    assert len(data.test) == 42  # one is a demonstration


def test_numbered_targets_are_never_guessed(tmp_path):
    made = write_rows(tmp_path / "t.jsonl", [{"text": f"row {n}", "label": n % 2} for n in range(9)])
    task = Task.of(prompt=PROMPT, test_data=made)
    assert "label is not used as the target" in load_task(task).warnings[0]
    with pytest.raises(UserError, match="are not the prompt's answers"):
        load_task(task.replace(target="label"))
    assert [q.target for q in load_task(task.replace(labels="good,bad")).test[:2]] == ["good", "bad"]


@pytest.mark.parametrize(
    ("system", "warning"),
    [
        ("Reply with one of: good, bad, unsure. No more.", "--labels bad,good,unsure"),
        ("Answer with good, bad or unsure", "--labels bad,good,unsure"),
        ("Labels:\n- good: liked\n- bad: disliked\n- not sure: else", "--labels bad,good,not sure"),
        ("You serve the {{ desk }} desk.", "{{ desk }} is sent as it is written"),
        ("You serve the {{ channel }} desk.", None),
        ("Read it, think, and say good or bad.", None),
    ],
)
def test_a_likely_mistake_gets_a_warning(rows, system, warning):
    warnings = load_task(Task.of(prompt=[SYSTEM | {"content": system}, *DEMOS], data=rows)).warnings
    assert [warning in text for text in warnings] == ([True] if warning else [])


def test_opening_instructions_and_their_acknowledgement_stay_first(rows):
    opening = pairs("Say good or bad.", "Understood.")
    bodies, _, evaluation = sent([*opening, *DEMOS], rows)
    assert all(body["messages"][:2] == opening for body in bodies) and evaluation.identity.task.shots == 4


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ({"contents": []}, {}, "must hold a list of messages"),
        (["hello"], {}, "message 1 must be an object"),
        ([user([{"type": "image_url"}])], {}, "'image_url', and only text"),
        ([user("a"), {"role": "assistant", "tool_calls": [{}]}], {}, "message 2 is a tool's call"),
        ([user("a"), {"role": "assistant", "content": ""}], {}, "message 2 is empty"),
        ([user("\ud83d"), *DEMOS[1:]], {}, "half a character"),
        ([*PROMPT, user("My card is lost")], {}, "the same for every row"),
        ([*PROMPT, user("Ticket: {text}")], {}, r"Write \{\{ text \}\} in place of \{text\}"),
        ([*PROMPT, user("{{ ticket }}")], {}, "no such column.*id, channel, text"),
        ({"messages": PROMPT, "api_key": "made-up"}, {}, "Take `api_key` out"),
        (PROMPT, {"shots": 2}, "Leave --shots out"),
        (PROMPT, {"instruction": "Label."}, "Leave `instruction` out"),
        (PROMPT, {"labels": "good,poor"}, "message 4 is answered with 'bad '"),
        (pairs("a", "good") * 1025, {}, "over the limit of 1024"),
    ],
)
def test_what_cannot_be_sent_as_written_is_refused(rows, tmp_path, content, flags, message):
    with pytest.raises(UserError, match=message):
        load_task(Task.of(prompt=saved(tmp_path, content), data=rows, **flags))


@pytest.mark.parametrize(
    "wording",
    [
        {},
        {"input": "id,text", "system": "Be {{ brief }}."},
        {"template": "{% if text %} <{{ text }}>\n{% endif %}"},
        {"layout": "block"},
        {"prompt": [SYSTEM, user("{{ text }}!")]},
    ],
)
def test_any_tasks_prompt_is_written_so_that_it_reads_back(rows, tmp_path, wording):
    demos = [{"id": n, "text": f"{{{{ {n} }}}} {{%", "label": ("good", "bad")[n % 2]} for n in range(4)]
    data = load_task(Task.of(data=rows, demos=write_rows(tmp_path / "demos.jsonl", demos), **wording))
    other = list(data.variants(data.test[0], 2, 0, lambda variant: variant.order).values())[1]
    write_prompt(tmp_path / "best.json", data.task, other.order)
    again = load_task(Task.of(prompt=tmp_path / "best.json", data=rows, labels="good,bad"))
    question = next(q for q in again.test + again.train + again.validation if q.row == data.test[0].row)
    (first,) = again.variants(question, 1, 0, lambda variant: variant.order).values()
    assert first.messages() == other.messages()


@pytest.mark.slow
def test_an_evaluation_resumes_without_its_file_and_notices_a_change(rows, tmp_path, base):
    file = saved(tmp_path, PROMPT)
    job = {"data": rows, "limit": 2, "out": tmp_path / "out"}
    records = sio.evaluate(base, prompt=file, **job).records
    moved = file.rename(tmp_path / "moved.json")
    assert all(sio.evaluate(base, prompt=path, **job).records == records for path in (file, moved))
    with pytest.raises(UserError, match=r"holds another job: task\.prompt\.content\.0"):
        sio.evaluate(base, prompt=saved(tmp_path, [SYSTEM | {"content": "Other."}, *DEMOS]), **job)


@pytest.mark.slow
def test_a_run_holds_its_prompt(rows, reviews, tmp_path, base, interrupt, caplog):
    file = saved(tmp_path, PROMPT)
    run = tmp_path / "run"
    job = {"prompt": file, "data": rows, "no_labels": True, "settings": QUICK | {"rollout.iterations": 2}}
    whole = sio.train(base, out=tmp_path / "whole", **job).folder
    interrupt(1)
    with pytest.raises(KeyboardInterrupt):
        sio.train(base, out=run, **job)
    file.unlink()
    sio.train(base, out=run, **job)
    assert all(tensor.equal(weights(whole)[name]) for name, tensor in weights(run).items())
    assert prompt_content(Run(run).recipe.tasks[0]) == PROMPT
    assert (sio.export(run, out=tmp_path / "model").folder / "config.json").exists()

    saved(tmp_path, [SYSTEM | {"content": "Other."}, *DEMOS])
    with pytest.raises(UserError, match="holds another run"):
        sio.train(base, out=run, **job)
    labelled = sio.evaluate(run, data=reviews, limit=20, controls=False)
    assert labelled.metrics["accuracy"].n and "Say good or bad." in labelled.records[0].variants[0].prompt
    assert "has changed since the run" in caplog.text
    assert "Other." in sio.evaluate(run, prompt=file, dry_run=True).examples[0]
