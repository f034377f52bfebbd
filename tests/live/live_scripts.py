"""A scripted server and the proxy, both real and on loopback, and the requests that the tests send."""

import inspect
import json
import math
import re

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from benchmarks.live_servers import LOOPBACK, in_a_thread
from sio.live.proxy import listen

USAGE = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 12}
USAGE |= {"prompt_tokens_details": {"cached_tokens": 4}}
CITIES = ["Oslo is cold.", "Rome is warm.", "Lima is dry.", "Kyiv is large."]


class ScriptedServer:
    """`script` takes a body, and returns a reply's text, a whole choice or a whole response."""

    def __init__(self):
        self.url = None
        self.script = None
        self.requests = []
        self.bodies = []

    async def respond(self, request):
        request.state.content = await request.body()
        self.requests.append(request)
        body = json.loads(request.state.content) if request.state.content.startswith(b"{") else None
        self.bodies.append(body)
        reply = self.script(body)
        if inspect.isawaitable(reply):
            reply = await reply
        if isinstance(reply, Response):
            return reply
        if isinstance(reply, str):
            reply = {"message": {"role": "assistant", "content": reply}, "finish_reason": "stop"}
        completion = {"id": "c", "object": "chat.completion", "created": 0, "model": "m", "usage": USAGE}
        return JSONResponse(completion | {"choices": [{"index": 0} | reply]})


@pytest.fixture(scope="module")
def running_upstream():
    upstream = ScriptedServer()
    application = Starlette(routes=[Route("/{path:path}", upstream.respond, methods=["GET", "POST"])])
    server = uvicorn.Server(uvicorn.Config(application, log_config=None, timeout_graceful_shutdown=1))
    with listen(LOOPBACK, 0) as listener, in_a_thread(server, listener) as upstream.url:
        yield upstream


@pytest.fixture
def upstream(running_upstream):
    running_upstream.requests.clear()
    running_upstream.bodies.clear()
    return running_upstream


def error(status, message="No."):
    return JSONResponse({"error": {"message": message}}, status, headers={"x-request-id": "r1"})


def with_log_probs(probabilities):
    """Returns a choice whose one token is the likeliest of these."""
    tokens = [{"token": token, "logprob": math.log(share)} for token, share in probabilities.items()]
    taken = max(tokens, key=lambda token: token["logprob"])
    return {
        "message": {"role": "assistant", "content": taken["token"]},
        "finish_reason": "stop",
        "logprobs": {"content": [taken | {"top_logprobs": tokens}]},
    }


def user(text):
    return [{"role": "user", "content": text}]


def documents(items=CITIES, ask="Question: Which city is warm?"):
    return user("\n".join(f"[{number}] {item}" for number, item in enumerate(items, 1)) + f"\n\n{ask}")


def shown_documents(body):
    return re.findall(r"^\[\d+\] (.*)$", body["messages"][-1]["content"], re.MULTILINE)


def number_of(body, item):
    return shown_documents(body).index(item) + 1


def judged(first="It is good.", second="It is poor.", ask="Reply with [[A]] or [[B]], or [[C]] for a tie."):
    return user(f"Which response is better? {ask}\n\nResponse A:\n{first}\n\nResponse B:\n{second}")


def good_one(body):
    text = body["messages"][-1]["content"]
    return "A" if text.index("It is good.") < text.index("It is poor.") else "B"


def few_shot(labels=("red", "green", "blue", "black"), question="What now?"):
    messages = [{"role": "system", "content": "Label each text as in the examples."}]
    for number, label in enumerate(labels):
        messages += [*user(f"demo {number}"), {"role": "assistant", "content": label}]
    return [*messages, *user(question)]


def last_label(body):
    return body["messages"][-2]["content"]
