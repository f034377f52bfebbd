"""What the proxy passes on, refuses and stores, and how it stops."""

import asyncio
import http.client
import json
import threading
from urllib.parse import urlsplit

import httpx2
import live_scripts
import openai
import pytest
from live_scripts import documents, error
from starlette.responses import JSONResponse, RedirectResponse

import sio
from benchmarks.live import soak
from benchmarks.live_servers import LOOPBACK, in_a_thread, proxy_server
from sio.live.planning import MAX_BODY_BYTES
from sio.live.proxy import Proxy, listen
from sio.live.request_log import RequestLog
from sio.live.settings import read_settings
from sio.live.upstream import Upstream
from sio.logs import read_log

running_upstream = live_scripts.running_upstream
upstream = live_scripts.upstream


@pytest.fixture(scope="module")
def proxy(running_upstream):
    with proxy_server(running_upstream.url, read_settings("vote")) as url:
        yield url


def status_of(proxy, path, method="GET", **headers):
    """Sends the path as it is written, which other clients would tidy."""
    connection = http.client.HTTPConnection(urlsplit(proxy).netloc, timeout=30)
    try:
        connection.request(method, path, headers=headers)
        return connection.getresponse().status
    finally:
        connection.close()


def test_other_routes_pass_through_with_the_callers_key_and_no_other(upstream, proxy, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the proxy's")
    upstream.script = lambda _: JSONResponse({"data": [{"id": "m"}]}, headers={"set-cookie": "user=first"})
    client = openai.OpenAI(base_url=proxy, api_key="key", default_query={"api-version": "1"})
    assert client.models.list().data[0].id == "m"
    httpx2.post(f"{proxy}/files", content=b"\x00bytes")

    first, second = upstream.requests
    assert (str(first.url), first.headers["authorization"]) == (
        f"{upstream.url}/models?api-version=1",
        "Bearer key",
    )
    assert second.state.content == b"\x00bytes"
    assert not {"authorization", "cookie"} & set(second.headers)


def test_a_redirect_is_not_followed(upstream, proxy):
    upstream.script = lambda _: RedirectResponse(f"{upstream.url}/elsewhere")
    assert status_of(proxy, "/v1/models") == 307
    assert httpx2.post(f"{proxy}/chat/completions", json={"messages": documents()}).status_code == 307
    assert not any("elsewhere" in request.url.path for request in upstream.requests)


@pytest.mark.parametrize(
    "path", ["/admin", "/v1x", "/v1/../admin", "/v1/%2e%2e/admin", "/v1/a/%252e%252e/b", "/v1/..%5cadmin"]
)
def test_a_path_cannot_leave_the_base_url(upstream, proxy, path):
    assert status_of(proxy, path) == 404
    assert not upstream.requests


def test_a_loopback_proxy_answers_only_to_its_own_name(upstream, proxy):
    assert status_of(proxy, "/v1/models", Host="rebound.invalid") == 400
    assert not upstream.requests


def test_a_body_over_the_limit_is_refused_unread(upstream, proxy):
    assert (
        status_of(proxy, "/v1/chat/completions", "POST", **{"Content-Length": str(MAX_BODY_BYTES + 1)}) == 413
    )
    assert not upstream.requests


def test_a_malformed_body_gets_the_servers_own_error(upstream, proxy):
    upstream.script = lambda _: error(400, "Not JSON")
    response = httpx2.post(f"{proxy}/chat/completions", content=b"[1,")
    assert (response.status_code, response.json()["error"]["message"]) == (400, "Not JSON")


def test_a_server_that_is_down_is_a_bad_gateway():
    with listen(LOOPBACK, 0) as listener:
        listener.shutdown(2)  # the port stays ours, and refuses connections
        with proxy_server(f"http://{LOOPBACK}:{listener.getsockname()[1]}/v1", read_settings("vote")) as url:
            assert httpx2.post(f"{url}/chat/completions", json={"messages": documents()}).status_code == 502


def test_a_caller_who_leaves_costs_no_more_calls(upstream, proxy):
    call_arrived = threading.Event()
    call_was_dropped = threading.Event()

    async def script(_):
        request = upstream.requests[-1]
        call_arrived.set()
        await request.receive()  # after the body, the only event is a disconnection
        call_was_dropped.set()
        return "Rome"

    upstream.script = script
    connection = http.client.HTTPConnection(urlsplit(proxy).netloc, timeout=30)
    connection.request("POST", "/v1/chat/completions", json.dumps({"messages": documents()}))
    assert call_arrived.wait(30)
    connection.close()
    assert call_was_dropped.wait(30)


def test_the_log_is_what_an_audit_reads_and_holds_no_key(upstream, tmp_path):
    path = tmp_path / "log.jsonl"
    proxy = Proxy(Upstream(upstream.url), read_settings("vote"), RequestLog(path))
    with listen(LOOPBACK, 0) as listener, in_a_thread(proxy.server(listener), listener) as url:
        completions = openai.OpenAI(base_url=url, api_key="secret").chat.completions
        upstream.script = lambda _: "Rome"
        completions.create(model="m", messages=documents(), extra_body={"api_key": "secret"})
        upstream.script = lambda _: error(401, "The key secret is wrong.")
        with pytest.raises(openai.AuthenticationError):
            completions.create(model="m", messages=documents())

    answered, refused = read_log(path)
    assert answered.body == refused.body == {"model": "m", "messages": documents()}
    assert (answered.reply["content"], refused.reply) == ("Rome", None)
    assert json.loads(path.read_text().splitlines()[0])["response"]["sio"]["calls"] == 2
    assert "secret" not in path.read_text()
    assert path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("address", ["{host}/v1", "http://user:key@{host}/v1", "http://{host}/v1?key=1"])
def test_a_bad_base_url_is_refused(upstream, address):
    with pytest.raises(sio.UserError, match="--base-url"):
        sio.serve(base_url=address.format(host=urlsplit(upstream.url).netloc), remedy="vote", port=0)


def test_a_port_in_use_is_explained(upstream):
    with pytest.raises(sio.UserError, match="Choose another --port"):
        sio.serve(base_url=upstream.url, remedy="vote", port=urlsplit(upstream.url).port)


@pytest.mark.slow
def test_the_command_crosses_no_requests_and_finishes_its_work_when_stopped():
    assert asyncio.run(soak(concurrency=20, seconds=60, max_requests=40))
