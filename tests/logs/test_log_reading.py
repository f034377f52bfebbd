"""Reading logs. One conversation is written in each format, and must come back as the same chat body."""

import gzip
import json
import tracemalloc
from pathlib import Path

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming

from sio.logs import LoggedRequest, SkippedRequest, UnusableRequest, choose_list, read_log, to_chat_body
from sio.support.errors import UserError

SCHEMA = {"type": "object", "properties": {"api_key": {"type": "string"}}}
FUNCTION = {"name": "look", "description": "Looks.", "parameters": SCHEMA}
ARGUMENTS = '{"at": "sky"}'
URL = "data:image/png;base64,AAAA"
PARTS = [{"type": "text", "text": "Rain?"}, {"type": "image_url", "image_url": {"url": URL}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": ARGUMENTS}}
REPLY = {"role": "assistant", "content": "No."}
CHAT = {
    "model": "m",
    "temperature": 0.5,
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": PARTS},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "Clear."},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
}
RESPONSES = {
    "model": "m",
    "temperature": 0.5,
    "instructions": "Be brief.",
    "input": [
        {
            "role": "user",
            "content": [{"type": "input_text", "text": "Rain?"}, {"type": "input_image", "image_url": URL}],
        },
        {"type": "function_call", "call_id": "c1", "name": "look", "arguments": ARGUMENTS},
        {"type": "function_call_output", "call_id": "c1", "output": "Clear."},
    ],
    "tools": [{"type": "function", **FUNCTION}],
    "previous_response_id": None,
}
IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
ANTHROPIC = {
    "model": "m",
    "temperature": 0.5,
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        {"role": "user", "content": [PARTS[0], IMAGE_BLOCK]},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c1", "name": "look", "input": {"at": "sky"}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "Clear."}]},
    ],
    "tools": [{"name": "look", "description": "Looks.", "input_schema": SCHEMA}],
}
GENERATION = {
    "type": "GENERATION",
    "traceId": "t",
    "model": "m",
    "modelParameters": {"temperature": "0.5", "max_tokens": "Infinity"},
    "input": {"messages": CHAT["messages"], "tools": CHAT["tools"]},
    "output": REPLY,
}
BLOB_STORAGE_ROW = {
    "type": "GENERATION",
    "trace_id": "t",
    "provided_model_name": "m",
    "model_parameters": '{"temperature": 0.5}',
    "input": json.dumps([*CHAT["messages"], {"role": "tool", "content": CHAT["tools"][0]}]),
    "output": json.dumps(REPLY),
}
SETTINGS = {"gen_ai.request.model": "m", "gen_ai.request.temperature": 0.5}
BLOB = {"type": "blob", "modality": "image", "mime_type": "image/png", "content": "AAAA"}
GEN_AI = SETTINGS | {
    "gen_ai.operation.name": "chat",
    "gen_ai.system_instructions": json.dumps([{"type": "text", "content": "Be brief."}]),
    "gen_ai.input.messages": json.dumps(
        [
            {"role": "user", "parts": [{"type": "text", "content": "Rain?"}, BLOB]},
            {"role": "assistant", "parts": [{"type": "tool_call", "id": "c1", **CALL["function"]}]},
            {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "Clear."}]},
        ]
    ),
    "gen_ai.tool.definitions": json.dumps(RESPONSES["tools"]),
    "gen_ai.output.messages": json.dumps(
        [{"role": "assistant", "parts": [{"type": "text", "content": "No."}]}]
    ),
}


def prefixed(prefix, fields):
    return {prefix + key: value for key, value in fields.items()}


FLAT = {
    **SETTINGS,
    **prefixed("gen_ai.prompt.0.", CHAT["messages"][0]),
    **prefixed("gen_ai.prompt.1.", {"role": "user", "content": json.dumps(PARTS)}),
    "gen_ai.prompt.2.role": "assistant",
    **prefixed("gen_ai.prompt.2.tool_calls.0.", {"id": "c1", **CALL["function"]}),
    **prefixed("gen_ai.prompt.3.", CHAT["messages"][3]),
    **prefixed("llm.request.functions.0.", FUNCTION | {"parameters": json.dumps(SCHEMA)}),
    **prefixed("gen_ai.completion.0.", REPLY),
}
OPEN_INFERENCE = {
    "openinference.span.kind": "LLM",
    "llm.model_name": "m",
    "llm.invocation_parameters": '{"temperature": 0.5, "api_key": "sk-secret"}',
    **prefixed("llm.input_messages.0.message.", CHAT["messages"][0]),
    "llm.input_messages.1.message.role": "user",
    **prefixed("llm.input_messages.1.message.contents.0.message_content.", PARTS[0]),
    **prefixed(
        "llm.input_messages.1.message.contents.1.message_content.", {"type": "image", "image.image.url": URL}
    ),
    "llm.input_messages.2.message.role": "assistant",
    "llm.input_messages.2.message.tool_calls.0.tool_call.id": "c1",
    **prefixed("llm.input_messages.2.message.tool_calls.0.tool_call.function.", CALL["function"]),
    **prefixed("llm.input_messages.3.message.", CHAT["messages"][3]),
    "llm.tools.0.tool.json_schema": json.dumps(CHAT["tools"][0]),
    **prefixed("llm.output_messages.0.message.", REPLY),
}


def otlp(attributes, **fields):
    pairs = [
        {"key": key, "value": {"stringValue" if isinstance(value, str) else "doubleValue": value}}
        for key, value in attributes.items()
    ]
    spans = [{"spanId": "1", "name": "GET /"}, {"spanId": "2", "attributes": pairs, **fields}]
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


@pytest.fixture
def read(tmp_path):
    def read_records(*records):
        path = tmp_path / "log.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return list(read_log(path))

    return read_records


OUTPUT = [
    {"type": "reasoning"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "No."}]},
]
RECORDS = {
    "chat": (CHAT, None),
    "wrapped": ({"request": CHAT, "response": {"choices": [{"message": REPLY}]}}, REPLY),
    "body as text": ({"body": json.dumps(CHAT), "headers": {"Authorization": "sk-secret"}}, None),
    "batch": ({"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": CHAT}, None),
    "responses": ({"request": RESPONSES, "response": {"output": OUTPUT}}, REPLY),
    "anthropic": (ANTHROPIC | {"response": REPLY | {"content": [{"type": "text", "text": "No."}]}}, REPLY),
    "anthropic batch": ({"custom_id": "1", "params": ANTHROPIC}, None),
    "langfuse trace": (
        {"input": "Rain?", "observations": [{"type": "SPAN", "traceId": "t"}, GENERATION]},
        REPLY,
    ),
    "langfuse page": ({"data": [GENERATION], "meta": {}}, REPLY),
    "langfuse blob storage": (BLOB_STORAGE_ROW, REPLY),
    "gen_ai": (otlp(GEN_AI), REPLY),
    "console exporter": ({"name": "chat m", "attributes": GEN_AI}, REPLY),
    "flat gen_ai": (otlp(FLAT), REPLY),
    "openinference": (otlp(OPEN_INFERENCE), REPLY),
}


@pytest.mark.parametrize(("record", "reply"), RECORDS.values(), ids=RECORDS)
def test_each_format_gives_the_same_body(read, record, reply):
    [request] = read(record)
    assert (request.body, request.reply) == (CHAT, reply)


def test_a_chat_body_stays_as_logged(read):
    body = CHAT | {"stream": True, "top_k": 3, "stop": None, "prompt_cache_key": "k", "max_tokens": 5}
    [request] = read(body | {"expected": 0, "timestamp": 1})
    assert json.dumps(request.body) == json.dumps(body)
    assert (request.place, request.target) == ("log.jsonl, line 1", 0)


def test_keys_and_headers_never_reach_the_body(read):
    names = ["api_key", "apiKey", "x-api-key", "headers", "extra_headers", "Authorization", "azure_ad_token"]
    secrets = dict.fromkeys(
        [*names, "aws_secret_access_key", "base_url", "extra_query", "token"], "sk-secret"
    )
    [request] = read(CHAT | secrets | {"extra_body": secrets | {"top_k": 3}, "metadata": secrets})
    assert request.body == CHAT | {"top_k": 3, "metadata": {}}


def test_settings_are_translated():
    output_format = {"type": "json_schema", "schema": SCHEMA}
    common = {
        "response_format": {"type": "json_schema", "json_schema": {"name": "response", "schema": SCHEMA}},
        "tool_choice": {"type": "function", "function": {"name": "look"}},
        "reasoning_effort": "low",
    }
    from_responses = to_chat_body(
        RESPONSES
        | {"text": {"format": output_format}, "reasoning": {"effort": "low", "summary": "auto"}}
        | {"tool_choice": {"type": "function", "name": "look"}, "max_output_tokens": 9, "include": []}
    )
    from_anthropic = to_chat_body(
        ANTHROPIC
        | {
            "output_config": {"format": output_format, "effort": "low"},
            "stop_sequences": ["."],
            "max_tokens": 9,
        }
        | {"tool_choice": {"type": "tool", "name": "look", "disable_parallel_tool_use": True}}
    )
    assert from_responses == CHAT | common | {"max_completion_tokens": 9}
    assert from_anthropic == CHAT | common | {"max_tokens": 9, "stop": ["."], "parallel_tool_calls": False}
    for body in (from_responses, from_anthropic):
        assert body.keys() <= CompletionCreateParamsNonStreaming.__annotations__.keys()


def test_anthropic_documents_become_a_list():
    blocks = [
        {"type": "document", "title": name, "source": {"type": "text", "data": f"On {name}"}} for name in "ab"
    ]

    def body(documents):
        return to_chat_body({"messages": [{"role": "user", "content": [*documents, PARTS[0]]}]})

    assert choose_list(body(blocks)).reordered([1, 0]) == body(blocks[::-1])


@pytest.mark.parametrize(
    ("body", "field"),
    [
        (RESPONSES | {"previous_response_id": "r1"}, "previous_response_id"),
        (RESPONSES | {"tools": [{"type": "web_search"}]}, "tools.web_search"),
        (RESPONSES | {"input": [*RESPONSES["input"], {"type": "reasoning"}]}, "input.reasoning"),
        (ANTHROPIC | {"mcp_servers": [{}]}, "mcp_servers"),
        (ANTHROPIC | {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.bash_20250124"),
    ],
)
def test_what_has_no_translation_is_named(body, field):
    with pytest.raises(UnusableRequest, match=f"`{field}` has no counterpart"):
        to_chat_body(body)


@pytest.mark.parametrize(
    "record",
    [
        GENERATION | {"input": "<truncated due to size exceeding limit>"},
        BLOB_STORAGE_ROW | {"input": BLOB_STORAGE_ROW["input"][:50]},
        otlp(GEN_AI | {"gen_ai.input.messages": GEN_AI["gen_ai.input.messages"][:50]}),
        otlp(FLAT, droppedAttributesCount=2),
        otlp({key: value for key, value in FLAT.items() if ".prompt.1." not in key}),
        otlp(OPEN_INFERENCE | {"llm.input_messages.0.message.content": "__REDACTED__"}),
        {"messages": [{"role": "user", "content": "Once upon... [truncated 900 chars]"}]},
        {"request": CHAT, "truncated": True},
        {"messages": [{"role": "user", "content": "Half an emoji \ud83d"}]},
        GENERATION | {"input": RESPONSES["input"][-1:]},
    ],
)
def test_a_truncated_request_is_skipped(read, record):
    [skipped] = read(record)
    assert "truncated" in skipped.reason


def test_what_is_no_request_is_skipped(read):
    embedding = {"url": "/v1/embeddings", "body": {"input": "Hi"}}
    records = [
        3,
        "Hi",
        [],
        {},
        {"messages": []},
        {"messages": [3]},
        {"messages": None},
        {"input": 3},
        embedding,
    ]
    records.append({"projectId": "p", "input": "Hi", "observations": ["an id"]})
    assert [type(entry) for entry in read(*records, CHAT)] == [SkippedRequest] * len(records) + [
        LoggedRequest
    ]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([CHAT, CHAT]),
        json.dumps([CHAT, CHAT], indent=2),
        f"[\n{json.dumps(CHAT)},\n{json.dumps(CHAT)}\n]",
        json.dumps(CHAT, indent=2) * 2,
        json.dumps({"data": [GENERATION, GENERATION]}, indent=1),
        "\ufeff" + f"{json.dumps(CHAT)}\r\n\r\n" * 2,
    ],
    ids=["array", "indented array", "array by lines", "indented bodies", "export", "windows"],
)
def test_file_layouts(tmp_path, text):
    path = tmp_path / "log.json.gz"
    path.write_bytes(gzip.compress(text.encode()))
    assert [request.body for request in read_log(path)] == [CHAT, CHAT]


def test_a_cut_line_costs_only_itself_but_a_cut_array_is_refused(tmp_path):
    path = tmp_path / "log"
    path.write_text(f"{json.dumps(CHAT)[:30]}\n{json.dumps(CHAT)}\n")
    assert [type(entry) for entry in read_log(path)] == [SkippedRequest, LoggedRequest]
    path.write_text(json.dumps([CHAT, CHAT], indent=1)[:-30])
    with pytest.raises(UserError, match="from record 2 on"):
        list(read_log(path))


@pytest.mark.slow
@pytest.mark.parametrize("as_array", [False, True])
def test_memory_is_flat(tmp_path, as_array):
    bodies = [{"messages": [{"role": "user", "content": "word " * 2_000}]}] * 500
    path = tmp_path / "log"
    path.write_text(json.dumps(bodies, indent=1) if as_array else "\n".join(map(json.dumps, bodies)))
    tracemalloc.start()
    count = sum(isinstance(entry, LoggedRequest) for entry in read_log(path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == len(bodies)
    assert peak < path.stat().st_size / 5


@pytest.mark.parametrize(
    ("file", "names"), [("rag", {"documents"}), ("agent", {"tools", "documents"}), ("judge", {"responses"})]
)
def test_the_example_logs(file, names):
    requests = read_log(Path(__file__).parents[2] / "examples" / "logs" / f"{file}.jsonl")
    assert {choose_list(request.body).name for request in requests} == names
