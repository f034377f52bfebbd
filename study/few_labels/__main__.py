"""python -m study.few_labels --data-dir DIR. The same command again resumes."""

import argparse
import logging
import time
from collections.abc import Callable
from pathlib import Path

from sio.support.files import append_jsonl, read_jsonl, write_text
from sio.support.progress import log
from sio.support.settings import read_toml
from study.few_labels.arms import ARMS
from study.few_labels.plan import Plan
from study.few_labels.tables import Result, as_letters, markdown

_HERE = Path(__file__).parent


def stored(out: Path) -> list[Result]:
    file = out / "results.jsonl"
    return [Result.model_validate(row) for _, row in read_jsonl(file)] if file.exists() else []


def run(plan: Plan, out: Path, data: Path | None, wanted: Callable[[str, int, str], bool]) -> None:
    """Does the jobs that `out` has no result for. Processes that want different jobs may share `out`."""
    for task, draw, arm in plan.jobs():
        done = {(own.task, own.draw, own.arm) for own in stored(out)}
        if data is None or (task, draw, arm) in done or not wanted(task, draw, arm):
            continue
        log.info("%s, draw %d: %s", task, draw, arm)
        rows, started = plan.rows(task, draw, data), time.process_time()
        (folder := out / "runs" / f"{task}-{draw}").mkdir(parents=True, exist_ok=True)
        try:
            answers = ARMS[arm](plan.model, rows, folder)
        except ImportError as missing:
            log.warning("%s did not run: %s", arm, missing)
            continue
        result = Result(
            task=task,
            draw=draw,
            arm=arm,
            seconds=round(time.process_time() - started),
            targets=as_letters(rows.labels.index(question.target) for question in rows.test),
            answers={method: list(map(as_letters, own.T)) for method, own in answers.items()},
        )
        append_jsonl(out / "results.jsonl", [result.model_dump()])
    write_text(out / "tables.md", markdown(plan, stored(out)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m study.few_labels")
    parser.add_argument("--data-dir", type=Path, help="without it, only the tables are written")
    parser.add_argument("--out", type=Path, default=_HERE, help="a new folder runs the study from the start")
    parser.add_argument("--task", action="append", help="all but the tuning tasks by default")
    parser.add_argument("--arm", action="append", choices=ARMS, help="all by default")
    parser.add_argument("--draws", type=int, help="only the first so many")
    asked, plan = parser.parse_args(), Plan.parse(read_toml(_HERE / "plan.toml"))
    tasks = asked.task or [name for name, own in plan.tasks.items() if not own.tuning]
    arms, draws = asked.arm or plan.arms, asked.draws or plan.draws
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    run(
        plan,
        asked.out,
        asked.data_dir,
        lambda task, draw, arm: task in tasks and draw < draws and arm in arms,
    )


if __name__ == "__main__":
    main()
