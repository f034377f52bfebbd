"""python -m benchmarks.gpu_check: whether sio is right on this GPU, and how fast. It downloads nothing.

Each part is a process of its own, so a crash or a hang in one loses no other. `--device cpu` is a rehearsal.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parent.parent
_PARITY = ["tests/model/packed", "tests/training/test_backward.py", "tests/backends/test_sampling.py"]
_SIDE_BY_SIDE, _IN_ALL = 170, 465
"""Seconds. The benchmark has what the others leave."""


def _run(arguments: list[str], seconds: float) -> dict[str, Any]:
    """A part prints its figures as lines of JSON, so those before a failure are kept."""
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTHONUNBUFFERED": "1",
    }
    paths = [str(_ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    started = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", *arguments],
        cwd=_ROOT,
        env=environment | {"PYTHONPATH": os.pathsep.join(paths)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, state = process.communicate(timeout=seconds)[0], None
        except subprocess.TimeoutExpired:
            process.kill()
            output, state = process.communicate()[0], "out of time"
    lines = output.splitlines()
    figures = {k: v for line in lines if line.startswith('{"') for k, v in json.loads(line).items()}
    return {
        "state": state or ("failed" if process.returncode else "passed"),
        "seconds": round(time.monotonic() - started),
        "figures": figures,
        "output": [line for line in lines if line and not line.startswith('{"')][-60:],
    }


def _parity(device: str) -> dict[str, Any]:
    if missing := [name for name in ("pytest", "hypothesis") if find_spec(name) is None]:
        return {"state": "skipped", "output": [f"It needs {' and '.join(missing)}."]}
    chosen = "cuda or compiled" if device == "cuda" else "cpu and qwen3"
    return _run(["pytest", "--tb=line", "-p", "no:cacheprovider", "-k", chosen, *_PARITY], _SIDE_BY_SIDE)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    asked, started = parser.parse_args(), time.monotonic()
    with ThreadPoolExecutor() as pool:
        parity = pool.submit(_parity, asked.device)
        training = pool.submit(_run, ["benchmarks.gpu_training", asked.device], _SIDE_BY_SIDE)
    parts = {"parity": parity.result(), "training": training.result()}
    parts["speed"] = _run(["benchmarks.gpu_speed", asked.device], started + _IN_ALL - time.monotonic())
    versions = {name: version(name) for name in ("torch", "transformers", "peft")}
    asked.out.write_text(json.dumps({"device": asked.device, "versions": versions, **parts}, indent=1) + "\n")
    print(*(f"{name}: {part['state']}" for name, part in parts.items()), f"See {asked.out}.", sep="\n")
    sys.exit(any(part["state"] not in ("passed", "skipped") for part in parts.values()))


if __name__ == "__main__":
    main()
