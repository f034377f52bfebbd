"""python -m study.generation [ARM ...] --data-dir DIR. The same command again resumes."""

import argparse
import logging
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from sio.support.files import append_jsonl, read_jsonl, write_text
from sio.support.progress import log
from sio.support.settings import read_toml
from study.generation.jobs import Result, do
from study.generation.plan import Plan
from study.generation.tables import markdown

_HERE = Path(__file__).parent


def run(plan: Plan, out: Path, data: Path | None, arms: Collection[str] = (), device: str = "auto") -> None:
    """Does the jobs that `out` has no result for. Processes with different `arms` may share `out`."""
    file = out / "results.jsonl"

    def results() -> dict[str, Result]:
        stored = [Result.model_validate(row) for _, row in read_jsonl(file)] if file.exists() else []
        found = {result.job.key: result for result in stored}
        write_text(out / "tables.md", markdown(plan, found))
        return found

    (out / "runs").mkdir(parents=True, exist_ok=True)
    for name, job in plan.jobs():
        wanted = any(fnmatchcase(name, f"*{arm}") for arm in arms or [""])
        if wanted and data is not None and job.key not in results():
            log.info("%s, seed %d: %s", name, job.seed, job.exam.model)
            append_jsonl(file, [do(job, data, out / "runs", device).model_dump(mode="json")])
    results()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m study.generation")
    parser.add_argument("arms", nargs="*", metavar="ARM", help="the end of 'title: arm', with * for anything")
    parser.add_argument("--data-dir", type=Path, help="without it, only the tables are written")
    parser.add_argument("--plan", type=Path, default=_HERE / "plan.toml")
    parser.add_argument("--out", type=Path, default=_HERE, help="a new folder runs the study from the start")
    parser.add_argument("--device", default="auto")
    asked = parser.parse_args()
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    run(Plan.parse(read_toml(asked.plan)), asked.out, asked.data_dir, asked.arms, asked.device)


if __name__ == "__main__":
    main()
