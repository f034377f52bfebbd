"""The inference engines that keep a prefix cache. Each takes prompts that are already tokens."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from shutil import which
from typing import Any, NamedTuple

import torch

from benchmarks.sizes import Size
from sio.model.packed.prefix_tree import TokenIds


class Work(NamedTuple):
    prompts: Sequence[TokenIds]
    new_tokens: int
    samples: int = 1
    """If one, it is greedy. If more, none may end early."""

    @property
    def context(self) -> int:
        return max(map(len, [*self.prompts, _WARM_UP])) + self.new_tokens + 8


Engine = Callable[[], list[list[int]]]
"""Returns the responses. A second call would find the prompts cached."""

_WARM_UP = list(range(7, 47))


@contextmanager
def llama_cpp(kind: str, size: Size, work: Work) -> Iterator[Engine]:
    """`kind` is f32 or q8_0, and takes the place of the {} in `size.gguf`."""
    if size.gguf is None or not which("llama-server"):
        raise ModuleNotFoundError("it needs --gguf, and llama-server on the PATH")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    drawn = work.samples > 1
    slots = work.samples if drawn else size.peer_slots
    flags = {"host": "127.0.0.1", "port": port, "model": size.gguf.format(kind), "cache-ram": 0}
    flags |= {"threads": torch.get_num_threads(), "flash-attn": "on" if size.peer_flash_attention else "off"}
    flags |= {"parallel": slots, "ctx-size": slots * work.context}
    body = {"n_predict": work.new_tokens, "n_cmpl": work.samples, "ignore_eos": drawn, "cache_prompt": True}
    body |= {"temperature": float(drawn), "samplers": ["temperature"], "return_tokens": True}

    def one(prompt: TokenIds) -> list[list[int]]:
        found = _ask(port, "/completion", body | {"prompt": prompt})
        return [own["tokens"] for own in (found if drawn else [found])]

    def respond() -> list[list[int]]:
        prompts = sorted(set(work.prompts))  # so that neighbours share the longest prefixes
        with ThreadPoolExecutor(slots) as pool:
            found = dict(zip(prompts, pool.map(one, prompts), strict=True))
        return [response for prompt in work.prompts for response in found[prompt]]

    command = ["llama-server", *(str(part) for key, value in flags.items() for part in (f"--{key}", value))]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _is_ready(port):
                if server.poll() is not None:
                    raise RuntimeError(f"This failed: {' '.join(command)}")
                time.sleep(0.2)
            _ask(port, "/completion", {"prompt": _WARM_UP, "n_predict": 2})
            yield respond
        finally:
            server.kill()


def _is_ready(port: int) -> bool:
    with suppress(OSError):
        return _ask(port, "/health").get("status") == "ok"
    return False


def _ask(port: int, path: str, body: Any = None) -> Any:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        method, text = ("POST", json.dumps(body)) if body else ("GET", None)
        connection.request(method, path, text, {"Content-Type": "application/json"})
        return json.load(connection.getresponse())


@contextmanager
def vllm(size: Size, work: Work) -> Iterator[Engine]:
    local = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    quick = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    os.environ.update(local | quick, VLLM_CPU_KVCACHE_SPACE="2", VLLM_LOGGING_LEVEL="ERROR")
    threads = torch.get_num_threads()
    from vllm import LLM, SamplingParams

    engine = LLM(
        size.model,
        dtype=str(size.dtype).removeprefix("torch."),
        enable_prefix_caching=True,
        enforce_eager=not size.peer_compiles,
        block_size=32,
        max_model_len=work.context,
        gpu_memory_utilization=0.2,
        generation_config="vllm",
        distributed_executor_backend="uni",
    )
    torch.set_num_threads(threads)

    engine.generate({"prompt_token_ids": _WARM_UP}, SamplingParams(max_tokens=2), use_tqdm=False)

    def respond() -> list[list[int]]:
        drawn = work.samples > 1
        asked = SamplingParams(
            n=work.samples,
            temperature=float(drawn),
            max_tokens=work.new_tokens,
            ignore_eos=drawn,
            detokenize=False,
        )
        outputs = engine.generate(
            [{"prompt_token_ids": list(p)} for p in work.prompts], asked, use_tqdm=False
        )
        return [list(own.token_ids) for output in outputs for own in output.outputs]

    yield respond


ENGINES = {
    "llama.cpp": partial(llama_cpp, "f32"),
    "llama.cpp, 8-bit": partial(llama_cpp, "q8_0"),
    "vLLM": vllm,
}
