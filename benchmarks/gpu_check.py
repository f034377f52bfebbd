"""`python -m benchmarks.gpu_check` checks that sio is right on this GPU, and measures its speed.

It downloads nothing. Each part runs in its own process, so a crash or a hang in one loses no other.
`--device cpu` rehearses it at a tiny size.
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
_PARITY_TESTS = [
    "tests/model/packed",
    "tests/model/test_fusing.py",
    "tests/training/test_backward.py",
    "tests/backends/test_sampling.py",
]
_CHECK_SECONDS = 170
"""The limit for the parity tests and for the training check, which run side by side."""
_TOTAL_SECONDS = 465
"""The speed measurement gets what the checks leave of this."""
_OUTPUT_LINES_KEPT = 60


def _run_part(arguments: list[str], timeout: float) -> dict[str, Any]:
    """A part prints its figures as lines of JSON, so those before a failure are kept."""
    started = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", *arguments],
        cwd=_ROOT,
        env=_offline_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
            state = "failed" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            process.kill()
            output, _ = process.communicate()
            state = "out of time"

    figures: dict[str, Any] = {}
    other_lines = []
    for line in output.splitlines():
        if line.startswith('{"'):
            figures |= json.loads(line)
        elif line:
            other_lines.append(line)
    return {
        "state": state,
        "seconds": round(time.monotonic() - started),
        "figures": figures,
        "output": other_lines[-_OUTPUT_LINES_KEPT:],
    }


def _offline_environment() -> dict[str, str]:
    """sio need not be installed, since its source is put on the path."""
    paths = [str(_ROOT / "src")]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    return os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": os.pathsep.join(paths),
    }


def _run_parity_tests(device: str) -> dict[str, Any]:
    missing = [name for name in ("pytest", "hypothesis") if find_spec(name) is None]
    if missing:
        return {"state": "skipped", "output": [f"It needs {' and '.join(missing)}."]}
    selection = "cuda or compiled" if device == "cuda" else "cpu and qwen3"
    arguments = ["pytest", "--tb=line", "-p", "no:cacheprovider", "-k", selection, *_PARITY_TESTS]
    return _run_part(arguments, _CHECK_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    args = parser.parse_args()

    deadline = time.monotonic() + _TOTAL_SECONDS
    with ThreadPoolExecutor() as pool:
        parity = pool.submit(_run_parity_tests, args.device)
        training = pool.submit(_run_part, ["benchmarks.gpu_training", args.device], _CHECK_SECONDS)
    speed = _run_part(["benchmarks.gpu_speed", args.device], deadline - time.monotonic())
    parts = {"parity": parity.result(), "training": training.result(), "speed": speed}

    versions = {name: version(name) for name in ("torch", "transformers", "peft")}
    args.out.write_text(json.dumps({"device": args.device, "versions": versions, **parts}, indent=1) + "\n")
    for name, part in parts.items():
        print(f"{name}: {part['state']}")
    print(f"See {args.out}.")
    if any(part["state"] not in ("passed", "skipped") for part in parts.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
