"""python -m study [PART ...] --data-dir DIR. The same command again resumes."""

import argparse
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from transformers.utils.logging import disable_progress_bar

from sio.storage import locked
from sio.support.errors import UserError
from sio.support.files import write_text
from sio.support.progress import log
from study.jobs import Bench
from study.parts import PARTS, Study
from study.plan import Job, Plan
from study.results import Results
from study.tables import markdown

_HERE = Path(__file__).parent


def run(plan: Plan, out: Path, data: Path | None, parts: Sequence[str] = PARTS, device: str = "auto") -> None:
    """Does the jobs that `out` has no result for, and rewrites the tables after each."""
    with locked(out / "runs"):
        results = Results(out / "results.jsonl")
        studies = [Study(plan, setting, results) for setting in plan.settings]
        write_text(out / "tables.md", markdown(studies))
        for number, job in enumerate(_missing(studies, parts), 1):
            if data is None:
                raise UserError("There are jobs left to do. Say where the data is: --data-dir DIR.")
            log.info("Job %d: %s", number, job.title)
            results.add(Bench(data, out / "runs", device).do(job))
            write_text(out / "tables.md", markdown(studies))


def _missing(studies: Sequence[Study], parts: Sequence[str]) -> Iterator[Job]:
    """Lazily, since each part's jobs follow from the results before it."""
    for part in filter(parts.__contains__, PARTS):
        for study in studies:
            if part != "tuning" and not all(map(study.results.get, study.tuning())):
                raise UserError(f"The part '{part}' needs the tuned settings. Run the part 'tuning' first.")
            yield from (job for job in getattr(study, part)() if not study.results.get(job))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m study")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all by default")
    parser.add_argument("--data-dir", type=Path, help="holds the files that the plan names")
    parser.add_argument("--plan", type=Path, default=_HERE / "plan.toml")
    parser.add_argument("--out", type=Path, default=_HERE, help="a new folder runs the study from the start")
    parser.add_argument("--device", default="auto")
    asked = parser.parse_args()
    if set(asked.parts) - set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    disable_progress_bar()
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        run(Plan.read(asked.plan), asked.out, asked.data_dir, asked.parts or PARTS, asked.device)
    except UserError as error:
        parser.exit(2, f"Error: {error}\n")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on.")


if __name__ == "__main__":
    main()
