"""Doing one job: training to the budget, unless that run is at hand, and then the exam."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sio.backends.local import LocalBackend, LocalModel
from sio.commands.train import train
from sio.data.dataset import load_task
from sio.data.task import Task, anchored
from sio.model.hardware import choose_device, choose_dtype
from sio.model.prompt_encoder import PromptEncoder
from sio.model.settings import MemoryConfig, SamplerConfig
from sio.model.source import ModelSource
from sio.storage.run import LOG, STATE, Run
from sio.support.files import read_jsonl
from sio.training.resolve import resolve
from sio.training.schedule import Schedule
from study.budget import iterations_within
from study.exams import examine
from study.plan import Job
from study.results import Cost, Result

# The exam comes after the last step, so a run's own validation is kept as small as it can be.
_UNWATCHED = {"questions": 1, "variants": 2, "every": 10**9}


@dataclass(frozen=True)
class Bench:
    data: Path
    runs: Path
    device: str

    def do(self, job: Job) -> Result:
        cost = None if job.recipe is None else self._train(job)
        source = ModelSource(job.protocol.model) if cost is None else Run(self.runs / job.run_key).source()
        place = choose_device(self.device), torch.float32
        model = LocalModel(source, *place, partial(source.policy, *place), MemoryConfig(), SamplerConfig())
        prompt_encoder = PromptEncoder(source, load_task(self._task(job.exam.task, job.task, job.exam.shots)))
        return Result(
            job=job,
            settings=job.settings(),
            cost=cost,
            scores=examine(LocalBackend(model, prompt_encoder), job),
        )

    def _train(self, job: Job) -> Cost:
        protocol, folder = job.protocol, self.runs / job.run_key
        tasks = [self._task(name, task, protocol.shots).model_dump() for name, task in job.trained_on.items()]
        dtype = str(choose_dtype("auto", choose_device(self.device))).removeprefix("torch.")
        fixed = {"model": protocol.model, "dtype": dtype, "tasks": tasks, "validation": _UNWATCHED}
        settings = {**(job.recipe or {}), **fixed}
        recipe, loaded = resolve("sio", None, Task(), settings)
        source = ModelSource(protocol.model)
        schedule = Schedule(recipe, [PromptEncoder(source, data) for data in loaded])
        iterations, flop = iterations_within(protocol.teraflop * 1e12, schedule, source.config)
        settings["rollout.iterations"] = iterations
        train(recipe="sio", settings=settings, device=self.device, out=folder)
        (folder / STATE).unlink(missing_ok=True)
        log = [line for _, line in read_jsonl(folder / LOG)]
        return Cost(
            dtype=dtype,
            steps=sum(line["event"] == "step" for line in log),
            teraflop=float(f"{flop / 1e12:.4g}"),
            seconds=round(sum(line.get("seconds", 0) for line in log)),
        )

    def _task(self, name: str, fields: Mapping[str, Any], shots: int) -> Task:
        return Task.parse(anchored(fields, self.data) | {"name": name, "shots": shots})
