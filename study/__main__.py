"""`python -m study --data-dir DIR` runs the jobs that have no result yet, and writes the tables.

The same command again goes on where it stopped. Several processes may run different jobs at once.
"""

import argparse
import logging
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from sio import UserError
from sio.support.files import write_text
from sio.support.progress import log
from study.plan import StudyJob, StudyPlan
from study.results import ResultStore
from study.tables import as_markdown

STUDY_DIR = Path(__file__).parent


def run_study(
    plan: StudyPlan, out: Path, data_dir: Path | None, patterns: Sequence[str] = (), device: str = "auto"
) -> None:
    """Runs the jobs that `out` has no result for. Without `data_dir`, it only lists them."""
    store = ResultStore(out / "results.jsonl")
    finished = store.read()
    for name, job in _select_jobs(plan, patterns):
        if job.key in finished:
            continue
        description = f"{name} (seed {job.seed}, draw {job.draw})"
        if data_dir is None:
            log.info("Not run: %s", description)
            continue
        from study.jobs import JobRunner  # it imports torch, which the tables do not need

        log.info("Running: %s", description)
        store.add(JobRunner(job, data_dir.resolve(), out.resolve() / "runs", device).run())
        finished = store.read()
        write_text(out / "tables.md", as_markdown(plan, finished))
    write_text(out / "tables.md", as_markdown(plan, store.read()))


def _select_jobs(plan: StudyPlan, patterns: Sequence[str]) -> list[tuple[str, StudyJob]]:
    jobs = plan.named_jobs()
    if not patterns:
        return jobs
    selected_names = set()
    for pattern in patterns:
        matches = {name for name, _ in jobs if fnmatchcase(name, f"*{pattern}*")}
        if not matches:
            raise UserError(f"No job's name has '{pattern}' in it. A job is named 'title: arm'.")
        selected_names |= matches
    return [(name, job) for name, job in jobs if name in selected_names]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m study", description=__doc__)
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="PATTERN",
        help="run only the jobs with this in their 'title: arm', where * stands for anything",
    )
    parser.add_argument(
        "--data-dir", type=Path, help="holds the files that the plan names; without it, no job is run"
    )
    parser.add_argument("--plan", type=Path, default=STUDY_DIR / "plan.toml")
    parser.add_argument(
        "--out", type=Path, default=STUDY_DIR, help="a new folder runs the study from the start"
    )
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        run_study(StudyPlan.read(args.plan), args.out, args.data_dir, args.patterns, args.device)
    except UserError as error:
        parser.exit(2, f"Error: {error}\n")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from here.")


if __name__ == "__main__":
    main()
