"""These inference engines keep a prefix cache, as sio does. Each takes prompts that are already tokenized."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from shutil import which
from typing import Any, NamedTuple

import torch

from benchmarks.sizes import BenchmarkSize
from sio.model.packed.prefix_tree import TokenIds

_LOOPBACK = "127.0.0.1"
_WARM_UP_PROMPT = list(range(7, 47))
_WARM_UP_TOKENS = 2
_SPARE_CONTEXT = 8
_POLL_SECONDS = 0.2
_VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": _LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_LOGGING_LEVEL": "ERROR",
}


class EngineRequests(NamedTuple):
    prompts: Sequence[TokenIds]
    new_tokens: int
    samples: int = 1
    """A single response is greedy. Several are sampled, and none of them may end early."""

    @property
    def is_sampled(self) -> bool:
        return self.samples > 1

    @property
    def temperature(self) -> float:
        return 1.0 if self.is_sampled else 0.0

    @property
    def context_length(self) -> int:
        longest_prompt = max(len(prompt) for prompt in (*self.prompts, _WARM_UP_PROMPT))
        return longest_prompt + self.new_tokens + _SPARE_CONTEXT


Generate = Callable[[], list[list[int]]]
"""Returns the responses. It is called once, since a second call would find the prompts cached."""

OpenEngine = Callable[[BenchmarkSize, EngineRequests], AbstractContextManager[Generate]]


@contextmanager
def open_llama_cpp(precision: str, size: BenchmarkSize, requests: EngineRequests) -> Iterator[Generate]:
    """`precision` is f32 or q8_0, and takes the place of the {} in `size.gguf`."""
    if size.gguf is None or not which("llama-server"):
        raise ModuleNotFoundError("it needs --gguf, and llama-server on the PATH")
    port = _free_port()
    slots = requests.samples if requests.is_sampled else size.peer_slots
    flags = {
        "host": _LOOPBACK,
        "port": port,
        "model": size.gguf.format(precision),
        "cache-ram": 0,
        "threads": torch.get_num_threads(),
        "flash-attn": "on" if size.peer_flash_attention else "off",
        "parallel": slots,
        "ctx-size": slots * requests.context_length,
    }
    body = {
        "n_predict": requests.new_tokens,
        "n_cmpl": requests.samples,
        "ignore_eos": requests.is_sampled,
        "cache_prompt": True,
        "temperature": requests.temperature,
        "samplers": ["temperature"],
        "return_tokens": True,
    }

    def complete(prompt: TokenIds) -> list[list[int]]:
        reply = _request(port, "/completion", body | {"prompt": prompt})
        completions = reply if requests.is_sampled else [reply]
        return [completion["tokens"] for completion in completions]

    def generate() -> list[list[int]]:
        prompts = sorted(set(requests.prompts))  # so that neighbours share the longest prefixes
        with ThreadPoolExecutor(slots) as pool:
            responses = dict(zip(prompts, pool.map(complete, prompts), strict=True))
        return [response for prompt in requests.prompts for response in responses[prompt]]

    with _llama_server(flags):
        _request(port, "/completion", {"prompt": _WARM_UP_PROMPT, "n_predict": _WARM_UP_TOKENS})
        yield generate


@contextmanager
def _llama_server(flags: dict[str, Any]) -> Iterator[None]:
    command = ["llama-server"]
    for flag, value in flags.items():
        command += [f"--{flag}", str(value)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _is_ready(flags["port"]):
                if server.poll() is not None:
                    raise RuntimeError(f"The server stopped before it was ready: {' '.join(command)}")
                time.sleep(_POLL_SECONDS)
            yield
        finally:
            server.kill()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return probe.getsockname()[1]


def _is_ready(port: int) -> bool:
    with suppress(OSError):
        return _request(port, "/health").get("status") == "ok"
    return False


def _request(port: int, path: str, body: Any = None) -> Any:
    with closing(HTTPConnection(_LOOPBACK, port)) as connection:
        if body is None:
            connection.request("GET", path)
        else:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        return json.load(connection.getresponse())


@contextmanager
def open_vllm(size: BenchmarkSize, requests: EngineRequests) -> Iterator[Generate]:
    os.environ.update(_VLLM_ENVIRONMENT)
    threads = torch.get_num_threads()
    from vllm import LLM, SamplingParams

    engine = LLM(
        size.model,
        dtype=size.dtype_name,
        enable_prefix_caching=True,
        enforce_eager=not size.peer_compiles,
        block_size=32,
        max_model_len=requests.context_length,
        gpu_memory_utilization=0.2,
        generation_config="vllm",
        distributed_executor_backend="uni",
    )
    torch.set_num_threads(threads)  # vLLM changes it as it starts
    warm_up = SamplingParams(max_tokens=_WARM_UP_TOKENS)
    engine.generate({"prompt_token_ids": _WARM_UP_PROMPT}, warm_up, use_tqdm=False)

    def generate() -> list[list[int]]:
        params = SamplingParams(
            n=requests.samples,
            temperature=requests.temperature,
            max_tokens=requests.new_tokens,
            ignore_eos=requests.is_sampled,
            detokenize=False,
        )
        prompts = [{"prompt_token_ids": list(prompt)} for prompt in requests.prompts]
        outputs = engine.generate(prompts, params, use_tqdm=False)
        return [list(completion.token_ids) for output in outputs for completion in output.outputs]

    yield generate


ENGINES: dict[str, OpenEngine] = {
    "llama.cpp": partial(open_llama_cpp, "f32"),
    "llama.cpp, 8-bit": partial(open_llama_cpp, "q8_0"),
    "vLLM": open_vllm,
}
