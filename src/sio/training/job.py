"""A training job checks all that it can without the weights, and then runs the teacher and the loop."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from importlib.metadata import version

import torch

from sio.backends.local import LocalModel
from sio.data.in_memory import save_in_run
from sio.data.invalid_rows import leave_out
from sio.data.task_data import TaskData
from sio.data.used_columns import used_columns
from sio.evaluation.leaks import row_of
from sio.evaluation.results import Plan
from sio.evaluation.training_data import named_files
from sio.inference.models import without_long_demonstrations
from sio.model.footprint import fit_batch_sizes
from sio.model.hardware import choose_dtype, memory_advice
from sio.model.policy import Policy
from sio.model.prompt_encoder import PromptEncoder, TokenizedQuestion
from sio.model.sentence_encoder import embed
from sio.model.settings import SamplerConfig
from sio.model.sharding import ShardedLayers
from sio.model.source import ModelSource
from sio.storage.run import Manifest, TrainerState
from sio.support import functions, processes
from sio.support.errors import UserError
from sio.support.progress import log
from sio.support.version import VERSION
from sio.training.checkpoints import RunWriter
from sio.training.loop import Trainer
from sio.training.memory import MemoryEstimate
from sio.training.pseudo_labelling import pool_of
from sio.training.recipe import Recipe
from sio.training.schedule import Schedule
from sio.training.teacher import Teacher, UnreliableTeacher
from sio.training.trackers import check_installed, tracking
from sio.training.unused_settings import active_terms
from sio.training.validation import Validator

_RECORDED_LIBRARIES = ("torch", "transformers", "peft")


class TrainingJob:
    """Making one renders every prompt of the run, so that one that is too long is found at once."""

    def __init__(
        self, recipe: Recipe, tasks: Sequence[TaskData], source: ModelSource, device: torch.device
    ) -> None:
        check_installed(recipe.log_with)
        self.source = source
        self.tasks = [without_long_demonstrations(data, source) for data in tasks]
        self.model = _trainable_model(recipe, source, device)
        self.recipe = recipe.replace(model=source.base, memory=self.model.memory.model_dump())
        prompt_encoders = [PromptEncoder(source, data) for data in self.tasks]
        self.schedule = Schedule(self.recipe, prompt_encoders)
        self.validator = Validator(self.recipe, self.model, prompt_encoders)
        self._longest_prompt = 0
        self._longest_response = 0
        self.trained_keys = self._check_questions()
        self.function_digests = functions.fingerprint(self.recipe.functions)

    def plan(self) -> Plan:
        """The size of the job, for a dry run."""
        work = [(tokenized.prompts, self._response_lengths(tokenized)) for tokenized in self._questions()]
        self._memory_estimate().announce()
        return Plan.of(work, self.recipe)

    def manifest(self) -> Manifest:
        labelled: list[str] = []
        rows = []
        for data in self.tasks:
            trained = (question for question in data.train if question.key in self.trained_keys)
            rows.append(sorted(map(row_of, trained)))
            if not self.recipe.use_labels:
                labelled += [question.key for question in data.train if question.target]
        return Manifest(
            recipe=self.recipe.model_dump(mode="json"),
            model_revision=self.source.revision,
            data_fingerprints=[data.fingerprint() for data in self.tasks],
            functions=self.function_digests or None,
            task_functions=functions.fingerprint(
                name for task in self.recipe.tasks for name in task.functions
            ),
            versions={"sio-llm": VERSION} | {name: version(name) for name in _RECORDED_LIBRARIES},
            trained_on=sorted(self.trained_keys),
            labelled=tuple(labelled),
            files=named_files(self.recipe.tasks),
            rows=rows,
        )

    def check_encoder(self) -> None:
        """Loads the sentence encoder, if the job needs one, before a folder is tied to its name."""
        if self.recipe.self_taught and self.recipe.has_task("choice"):
            embed(self.recipe.teacher.encoder, ["Does it load?"])

    def run(self, writer: RunWriter, manifest: Manifest) -> TrainerState:
        """Trains to the end. The caller holds the folder's lock, and has checked that it is this run's."""
        self._check_processes()
        self._memory_estimate().check()
        halved = self.model.memory.batch_tokens // 2
        with (
            memory_advice(f"--set memory.batch_tokens={halved} --set memory.checkpointing=true"),
            ExitStack() as stack,
        ):
            self.validator.leave_out_rows(writer.rows_no_longer_in(manifest))
            policy = self.model.policy
            if policy.shards is not None:
                stack.enter_context(processes.while_waiting(policy.shards.serve_others))
            dtype = str(self.model.dtype).removeprefix("torch.")
            log.info("Training %s on %s in %s.", self.source.base, policy.device, dtype)
            processes.on_main(lambda: self._begin(writer, manifest, policy))
            schedule = self._teach(writer) if self.recipe.needs_teacher else self.schedule
            sources = [name for task in self.recipe.tasks for name in task.sources]
            # A reward function is given every column.
            columns = None if self.recipe.rollout.rewards else used_columns(self.recipe.tasks)
            processes.on_main(lambda: save_in_run(writer.folder, sources, columns))
            with tracking(self.recipe.log_with if processes.is_main() else (), writer.folder) as track:
                trainer = Trainer(self.model, schedule, self.validator, writer, track)
                trainer.run()
        return trainer.state

    def _check_processes(self) -> None:
        count = processes.count()
        if self.recipe.memory.shard and count == 1:
            raise UserError(
                "--shard needs several processes: torchrun --nproc-per-node N -m sio train --shard."
            )
        busy = max(map(len, self.schedule.batches(0)))
        if busy < count:
            log.warning(
                f"A step has {busy} questions, so {count - busy} of the {count} processes have none. A new "
                f"run uses them all if optimizer.groups and rollout.questions are {count} or more."
            )

    def _memory_estimate(self) -> MemoryEstimate:
        return MemoryEstimate(self.recipe, self.model, self._longest_prompt, self._longest_response)

    def _questions(self) -> Iterator[TokenizedQuestion]:
        for iteration in range(self.recipe.rollout.iterations):
            for batch in self.schedule.batches(iteration):
                yield from batch

    def _check_questions(self) -> set[str]:
        """Refuses data with many unusable rows, and returns the keys of the questions to be trained on."""
        keys = set()
        for tokenized in self._questions():
            keys.add(tokenized.question.key)
            self._longest_prompt = max(self._longest_prompt, *map(len, tokenized.ids))
            self._longest_response = max(self._longest_response, *self._response_lengths(tokenized))
        invalid = self.schedule.invalid
        warnings = list(leave_out(list(invalid.values()), len(keys | invalid.keys())))
        for data in self.tasks:
            warnings += data.warnings
            if self.recipe.self_taught and data.task.kind == "choice":
                # The rows are chosen again by their pseudo-labels, from the whole pool.
                keys |= {question.key for question in pool_of(data, self.recipe)}
        for warning in warnings:
            log.warning(warning)
        return keys

    def _response_lengths(self, tokenized: TokenizedQuestion) -> list[int]:
        """The most tokens that each response to one of the question's prompts can have."""
        if tokenized.prompt_encoder.data.task.kind == "choice":
            return list(map(len, tokenized.labels))
        if self.recipe.objective.needs("gold"):  # nothing is sampled, and a teacher has yet to answer
            return [self.recipe.rollout.max_new_tokens if self.recipe.self_taught else len(tokenized.gold())]
        return [self.recipe.rollout.max_new_tokens] * self.recipe.rollout.samples

    def _begin(self, writer: RunWriter, manifest: Manifest, policy: Policy) -> None:
        if writer.exists():
            return
        unsupported = [term.name for term in active_terms(self.recipe) if not term.supports(policy)]
        if unsupported:
            flags = " ".join(f"--set objective.{name}=0" for name in unsupported)
            raise UserError(
                f"The recipe reads the model's layers for {' and '.join(unsupported)}, and the architecture "
                f"of {self.source.base} does not allow that. Choose another model, or train without: {flags}."
            )
        writer.begin(manifest, self.source)

    def _teach(self, writer: RunWriter) -> Schedule:
        """Returns the schedule of the questions as the teacher has annotated them."""
        teacher = Teacher(self.recipe, self.model, writer)
        keys = self.trained_keys - self.schedule.invalid.keys()
        prompt_encoders = []
        for prompt_encoder in self.schedule.prompt_encoders:
            questions = [question for question in prompt_encoder.data.train if question.key in keys]
            try:
                annotated = teacher.annotate(prompt_encoder, questions)
            except UnreliableTeacher:
                processes.on_main(writer.release)
                raise
            prompt_encoders.append(PromptEncoder(self.source, annotated))
        self.validator.pseudo_labels = teacher.pseudo_labels()
        return Schedule(self.recipe, prompt_encoders, right_items_known=True)


def _trainable_model(recipe: Recipe, source: ModelSource, device: torch.device) -> LocalModel:
    if recipe.memory.shard:
        _check_can_shard(recipe, source)
    dtype = choose_dtype(recipe.dtype, device)
    memory = fit_batch_sizes(recipe.memory, source, device, dtype, training=True)

    def load() -> Policy:
        if memory.shard:
            model = source.base_model(torch.device("cpu"), dtype)  # no one device need have room for it
            return Policy(model, recipe.adapter, recipe.seed, ShardedLayers(model, device))
        policy = Policy(source.base_model(device, dtype), recipe.adapter, recipe.seed)
        if recipe.memory.checkpointing:
            policy.backbone.checkpoint_layers()
        return policy

    return LocalModel(
        source, device, dtype, load, memory, SamplerConfig() if memory.shard else recipe.sampler
    )


def _check_can_shard(recipe: Recipe, source: ModelSource) -> None:
    if recipe.sampler.engine == "vllm":
        raise UserError("vLLM needs the whole model on each GPU, so --shard needs --sampler local.")
    if source.quantised:
        raise UserError("--shard cannot split a quantised model. Use the model's unquantised weights.")
