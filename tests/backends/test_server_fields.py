"""The fields that sio adds to a request, and servers that are picky about them."""

import json

import pytest

import sio
from sio import UserError

import faulty_server
from faulty_server import error, warned

server = faulty_server.server
audit = faulty_server.audit


def test_busy_servers_are_retried_and_refused_fields_are_dropped_and_named(audit, server):
    expected = audit(temperature=0.7).records
    busy = iter([429, 503, 500])

    def fault(body):
        if status := next(busy, None):
            return status, "busy"
        if "max_tokens" in body:
            return 400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        return next(
            ((400, f"Unknown parameter: '{name}'") for name in ("top_k", "seed") if name in body), None
        )

    server.fault = fault
    evaluation = audit(temperature=0.7)
    assert evaluation.records == expected and server.requests[-1]["max_completion_tokens"] == 64
    assert "The server refused seed, top_k" in evaluation.warnings[-1]


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("temperature", lambda body: error(400, "Only the default (1) is supported.", param="temperature")),
        ("top_p", lambda body: error(400, "`temperature` and `top_p` cannot both be specified.")),
        ("reasoning_effort", lambda body: (400, "Unrecognized request argument: reasoning_effort")),
        ("logprobs", lambda body: (403, "You are not allowed to request logprobs from this model")),
        ("top_k", lambda body: (400, [{"error": {"message": 'Unknown name "top_k": no such field.'}}])),
        ("min_p", lambda body: (422, {"detail": [{"loc": ["body", "min_p"], "msg": "No", "input": body}]})),
        ("seed", lambda body: (400, f"seed is not supported. You sent {json.dumps(body)}")),
        ("seed", lambda body: (400, f"seed is not supported. You sent {body}")),
    ],
)
def test_only_the_field_that_was_refused_is_dropped(audit, server, name, complaint):
    server.fault = lambda body: name in body and complaint(body)
    evaluation = audit(
        system="Mind the temperature, the seed and the content filter.",
        concurrency=1,
        temperature=0.7,
        limit=2,
    )
    first, last = server.requests[0], server.requests[-1]
    assert first.keys() - last.keys() - {"top_logprobs"} == {name}
    assert warned(evaluation, f"The server refused {name}, so")
    assert sum(name in request for request in server.requests) <= 2


def test_a_field_named_in_an_echo_of_the_prompt_is_kept(audit, server):
    system = "Is the seed at this temperature flagged?"
    server.fault = lambda body: (400, f"Cannot process: {body['messages'][0]['content']}")
    with pytest.raises(UserError, match="Cannot process"):
        audit(system=system, concurrency=1)
    assert len(server.requests) == 4  # the request and a probe, each with and without the added fields
    filtered = iter([error(400, "Blocked for the word: seed", code="content_filter")])
    server.fault = lambda body: next(filtered, None)
    assert not warned(audit(system=system), "own defaults") and "seed" in server.requests[-1]


def test_a_request_holds_only_what_can_change_its_reply(audit, server):
    audit(limit=1)
    assert not server.requests[-1].keys() & {
        "top_p",
        "top_k",
        "min_p",
        "presence_penalty",
        "frequency_penalty",
    }
    audit(limit=1, temperature=0.7)
    neutral = {"temperature": 0.7, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    assert server.requests[-1].items() >= neutral.items()


@pytest.mark.parametrize("concurrency", [1, 8])
@pytest.mark.parametrize(
    ("names", "complaint"),
    [
        (["repetition_penalty"], (400, {"error": "Argument not supported on this model: repetitionPenalty"})),
        (["reasoning_effort"], (400, "Reasoning is mandatory for this endpoint and cannot be disabled.")),
        (["reasoning_effort"], (400, [{"error": {"message": "Cannot set thinking_budget to 0."}}])),
        (["chat_template_kwargs", "seed"], (200, {"error": {"code": 400, "message": "Provider error"}})),
        (["temperature"], (422, b"Unprocessable")),
    ],
)
def test_a_field_that_the_error_does_not_name_is_the_only_one_lost(
    audit, server, names, complaint, concurrency
):
    expected = audit(limit=2).records
    all_fields = server.requests[-1].keys()
    server.requests = []
    server.fault = lambda body: any(name in body for name in names) and complaint
    evaluation = audit(limit=2, concurrency=concurrency)
    assert evaluation.records == expected
    assert all_fields - server.requests[-1].keys() == set(names)
    assert warned(evaluation, f"The server refused {', '.join(names)}, so")
    assert warned(evaluation, "not drawn at the temperature") == (names == ["temperature"])
    # Each worker is rejected once, and only one of them searches.
    assert len(server.requests) <= 2 * 8 + concurrency + len(all_fields)


def test_a_stray_400_costs_no_field(audit, server):
    faults = iter([(400, "Something went wrong")])
    server.fault = lambda body: next(faults, None)
    evaluation = audit(limit=1, concurrency=1)
    assert server.requests[-1].keys() == server.requests[0].keys() and not warned(evaluation, "own defaults")


@pytest.mark.parametrize("field", ["top_p", "temperature"])
@pytest.mark.parametrize("message", ["Unsupported parameter: {}", "Bad request"])
def test_a_field_of_the_users_is_never_dropped(server, reviews, field, message):
    messages = []
    for label in ("good", "bad", "good"):
        messages.append({"role": "user", "content": f"Review {len(messages)} is {label}"})
        messages.append({"role": "assistant", "content": label})
    prompt = {"messages": messages, field: 0.5}
    server.fault = lambda body: field in body and (400, message.format(field))
    with pytest.raises(UserError, match=message.format(field)):
        sio.evaluate("served", base_url=server.url, data=reviews, prompt=prompt, limit=1)
    assert all(request[field] == 0.5 for request in server.requests)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (error(400, "Invalid model name"), "Invalid model name"),
        ((422, {"detail": [{"loc": ["body", "model"], "msg": "Field required"}]}), "Field required"),
    ],
)
def test_a_400_for_any_request_stops_the_job_after_a_bare_request_and_a_probe(audit, server, fault, message):
    server.fault = lambda body: fault
    with pytest.raises(UserError, match=message):
        audit(concurrency=1)
    assert server.requests[1].keys() == {"model", "messages", "max_tokens", "key", "path"}
    assert len(server.requests) == 4
