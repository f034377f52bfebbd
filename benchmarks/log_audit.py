"""Measures the calls and the memory that an audit of a log takes, on a scripted server whose truth is known.

It uses the tests' made-up log and model:

    PYTHONPATH=tests:tests/commands python benchmarks/log_audit.py 2000 --share 0.3
"""

import argparse
import itertools
import resource
import tempfile
from pathlib import Path
from typing import Any

from logged import rag_model, rag_request, write_log

import sio
from sio.evaluation.results import Evaluation

from scripted import serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", type=int, help="How many requests the log has.")
    parser.add_argument("--share", type=float, nargs="+", default=[0.3], help="The true disagreement.")
    parser.add_argument("--seed", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        log = write_log(Path(folder) / "log.jsonl", map(rag_request, range(arguments.requests)))
        for share, seed in itertools.product(arguments.share, arguments.seed):
            print(f"{arguments.requests} requests, truth {share}, seed {seed}: {audit(log, share, seed)}")


def audit(log: str, share: float, seed: int) -> str:
    model = rag_model(share)
    calls = itertools.count()

    def counted(body: dict[str, Any]) -> str:
        next(calls)
        return str(model(body))

    with serving(counted) as url:
        evaluation = sio.evaluate(requests=log, base_url=url, seed=seed)
    assert isinstance(evaluation, Evaluation)
    estimate = evaluation.metrics["disagreement"]
    peak_mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return (
        f"{evaluation.verdict.finding}, {estimate.value:.3f} [{estimate.low:.3f}, {estimate.high:.3f}], "
        f"{len(evaluation.records)} asked, {next(calls)} calls, {peak_mebibytes} MiB at most"
    )


if __name__ == "__main__":
    main()
