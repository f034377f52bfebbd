"""Which model to ask and where it runs, and the one function that opens it as a `Backend`.

Nothing here imports torch unless the model is local.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from sio.backends import Backend, ModelIdentity
from sio.backends.server import ServerBackend
from sio.backends.server.endpoint import Endpoint
from sio.data.invalid_rows import are_few, first_few
from sio.data.task_data import TaskData
from sio.model.settings import Dtype, Engine, MemoryConfig, SamplerConfig
from sio.storage.run import Run
from sio.support.errors import UserError
from sio.support.files import user_path
from sio.support.settings import Settings

if TYPE_CHECKING:
    from sio.model.source import ModelSource


class MachineConfig(Settings):
    """How a local model is loaded and run, for training and inference alike."""

    revision: str | None = None
    """A commit of the model on the hub."""
    sampler: Engine = "local"
    """The engine that samples responses. `auto` is vLLM on a GPU where that is installed."""
    vllm: dict[str, Any] = Field(default_factory=dict)
    """An argument for vLLM."""
    dtype: Dtype = "auto"
    """The precision of the weights. `auto` is what the hardware is fast at."""
    device: str = "auto"
    """Where the model runs: cpu, cuda or cuda:N."""
    trust_remote_code: bool = False
    """Run code that the model or the run folder names."""


class ModelConfig(MachineConfig):
    """Says which model answers, and where it is."""

    model: Any = Field(None, exclude=True)
    """A name or a folder, or a model that the caller has loaded. A logged request may name its own."""
    tokenizer: Any = Field(None, exclude=True)
    """A loaded model's tokenizer."""
    base: str | Path | None = None
    """Where a run's base model is, if it has moved."""
    checkpoint: int | None = Field(None, ge=0)
    """Use a run's checkpoint after this iteration, in place of the one that it kept. 0 is the base model."""
    batch_tokens: int | None = None
    """How many tokens go through a local model at once."""
    base_url: str | None = None
    """Ask the model of that name on this OpenAI-compatible server."""
    concurrency: int = 8
    """How many requests go to the server at once."""
    timeout: float = Field(120, allow_inf_nan=True)
    """How many seconds to wait for each of the server's replies."""
    max_calls: int | None = Field(None, ge=1)
    """Send the server at most this many requests, retries included. The same command then resumes."""

    @property
    def name(self) -> str | None:
        """The model's name or folder. A loaded model has none."""
        return str(self.model) if isinstance(self.model, str | Path) else None

    @property
    def folder(self) -> Path | None:
        """The folder that the name stands for, if there is one."""
        return user_path(self.name) if self.name and user_path(self.name).is_dir() else None

    @cached_property
    def run(self) -> Run | None:
        """The run whose weights are asked for, if the name is a run folder."""
        is_run = self.folder and self.base_url is None and Run(self.folder).exists()
        return Run(self.folder) if self.folder and is_run else None

    @property
    def is_loaded(self) -> bool:
        return self.model is not None and self.name is None

    @cached_property
    def endpoint(self) -> Endpoint:
        """The server. The model and any judge share it, and so share the cap on calls."""
        assert self.base_url is not None
        return Endpoint(self.base_url, self.concurrency, self.timeout, self.max_calls)

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.model is None and self.base_url is None:
            raise ValueError("Say which model to ask, with --model. For a log, --base-url alone is enough")
        if self.max_calls is not None and self.base_url is None:
            raise ValueError("--max-calls caps the calls to a server, so it goes with --base-url")
        if self.name is not None and self.tokenizer is not None:
            raise ValueError("`tokenizer` goes with a loaded model. A named one brings its own")
        for keyword in ("revision", "base_url"):
            if self.is_loaded and getattr(self, keyword) is not None:
                raise ValueError(f"`{keyword}` goes with a model's name, and not with a loaded model")
        for keyword in ("base", "checkpoint"):
            if self.run is None and getattr(self, keyword) is not None:
                raise ValueError(f"--{keyword} is for a run folder")
        if self.revision is not None and (self.run or self.base_url):
            raise ValueError("--revision is for a model on the hub")
        return self


def open_backend(
    config: ModelConfig,
    data: TaskData,
    *,
    resumed: ModelIdentity | None = None,
    distributed: bool = False,
    cache_prefixes: bool = False,
    replaced: Mapping[str, Any] | None = None,
) -> Backend:
    """Opens a model for a task, without loading its weights or sending a request.

    Args:
        config: Which model, and where.
        data: The task. The backend's own `data` is this, adapted to the model.
        resumed: The model of the job being resumed. Its hub commit is kept, as the branch may have moved.
        distributed: Whether to join the processes that torchrun started.
        cache_prefixes: Whether all questions share their demonstrations, which are then run only once.
        replaced: The `temperature` and `max_new_tokens` that replace those of logged requests, if any do.
    """
    memory = MemoryConfig.of(batch_tokens=config.batch_tokens)
    sampling = SamplerConfig.of(engine=config.sampler, vllm=config.vllm or None)
    if config.base_url is not None:
        if config.model is None and data.log is None:
            raise UserError("Say which of the server's models to ask, with --model.")
        # A server cannot score labels, so it writes them.
        served = replace(data, task=data.task.replace(kind="generation"))
        return ServerBackend(served, config.endpoint, config.name, replaced)

    from sio.backends.local import LocalBackend, LocalModel
    from sio.model.loaded import source_of
    from sio.model.prompt_encoder import PromptEncoder

    if config.run is not None:
        source = config.run.source(config.trust_remote_code, config.base, checkpoint=config.checkpoint)
    else:
        revision = config.revision
        if revision is None and resumed is not None and resumed.model == config.name:
            revision = resumed.revision
        source = source_of(config.model, config.tokenizer, config.trust_remote_code, revision)
    model = LocalModel.of(source, config.device, config.dtype, memory, sampling, distributed)
    return LocalBackend(
        model, PromptEncoder(source, without_long_demonstrations(data, source)), cache_prefixes
    )


def without_long_demonstrations(data: TaskData, source: "ModelSource") -> TaskData:
    """Drops the few demonstrations that are so long that they would spoil every prompt that drew them."""
    shots = data.task.shots
    if data.task.demos or not (shots and data.demonstration and source.context):
        return data

    def count_tokens(text: str) -> int:
        return len(source.tokenizer(text, verbose=False)["input_ids"])

    texts = [question.text + (question.solution or "") for question in data.demonstration]
    median_text = sorted(texts, key=len)[len(texts) // 2]
    room = source.context - shots * count_tokens(median_text)
    # A text has no more tokens than bytes, so most need no tokenizing.
    too_long = [
        question
        for question, text in zip(data.demonstration, texts, strict=True)
        if len(text.encode()) > room and count_tokens(text) > room
    ]
    if not too_long or len(texts) - len(too_long) < shots or not are_few(len(too_long), len(texts)):
        return data
    places = first_few([question.place for question in too_long])
    return replace(
        data,
        demonstration=[question for question in data.demonstration if question not in too_long],
        warnings=[*data.warnings, f"Too long for the model, so never demonstrations: {places}."],
    )
