"""The plan says what the study runs. It is read from `plan.toml`, and expands into jobs."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from sio import UserError
from sio.support.seeds import digest
from sio.support.settings import Settings, merge, read_toml

TaskFields = dict[str, Any]
"""Fields of `sio.Task`, with paths inside the data folder."""

METRIC_TITLES = {
    "accuracy": "Accuracy",
    "macro_f1": "Macro-F1",
    "contains_answer": "Contains the answer",
    "worst_variant_accuracy": "Right in every variant",
    "best_variant_accuracy": "Right in some variant",
    "vote_accuracy": "Accuracy of a vote",
    "field_accuracy": "Field accuracy",
    "valid_json_share": "Valid JSON",
    "flip_rate": "Flip rate",
    "decisive_flip_rate": "Flips between right and wrong",
    "field_flip_rate": "Field flip rate",
    "jaccard_distance": "Jaccard distance",
    "self_inconsistency": "Self-Inconsistency",
    "remedy_flips": "Changes when run again in other orders",
    "demonstration_gain": "Gain from demonstrations",
    "demonstration_reliance": "Reliance on demonstrations",
    "confidence": "Confidence",
    "top_answer_share": "Top answer's share",
}
"""The metrics that a table can show. Those that sio measures are stored for every job that has them."""

_KEY_LENGTH = 12


class FewLabels(Settings):
    """Turns a labelled file into a few labelled examples, a pool of unlabelled rows and test rows."""

    unlabelled_rows: int
    draws: int = Field(1, ge=1)
    """How many times the examples and the pool are drawn. The test rows stay the same."""


class Setup(Settings):
    """What all arms of a comparison share: the base model, the data, and how they are evaluated."""

    model: str
    dtype: Literal["float32", "bfloat16"] = "float32"
    task: TaskFields
    """The task that is evaluated."""
    train_on: tuple[TaskFields, ...] = ()
    """The tasks to train on, if they are not `task`."""
    few_labels: FewLabels | None = None
    split: Literal["test", "validation"] = "test"
    questions: int
    """The most questions to evaluate on."""
    list_length: int | None = None
    """The evaluated questions' lists are filled up to this many passages. Training's stay as they are."""
    variants: int | None = None
    max_new_tokens: int | None = None
    controls: bool = False
    """Whether to run the controls of `sio.evaluate`, such as the one with mislabelled demonstrations."""


class Arm(Settings):
    """One method. With no settings, it is the base model as it is."""

    recipe: str | None = None
    set: dict[str, Any] = Field(default_factory=dict)
    """Settings over the recipe's, by dotted key."""
    training_dtype: Literal["float32", "bfloat16"] | None = None
    """The dtype to train in, if it is not the setup's. The evaluation always uses the setup's."""
    remedy: str | None = None
    """The arm's figures are those of this entry in `Evaluation.remedies`."""
    predict: dict[str, Any] | None = None
    """The arm's answers come from `sio.predict`, with these keywords."""
    reranker: str | None = None
    """Each question keeps only the item that this cross-encoder scores highest."""
    classifier: Literal["k-means", "setfit"] | None = None
    """A method that uses a sentence encoder in place of the language model."""
    encoder: str | None = None
    seeds: int = Field(1, ge=1, exclude=True)
    """How many times it is trained. It is no part of a job, so raising it keeps the earlier results."""

    @model_validator(mode="after")
    def _is_one_method(self) -> Self:
        if self.recipe is None and (self.set or self.seeds > 1):
            raise ValueError("an arm with settings or seeds must name its recipe")
        if (self.classifier is None) != (self.encoder is None):
            raise ValueError("a classifier and its encoder go together")
        return self


class StudyJob(Settings):
    """One arm in one setup, under one training seed and one draw of labelled examples."""

    setup: Setup
    arm: Arm
    seed: int = 0
    draw: int = 0

    @property
    def key(self) -> str:
        """Identifies the job's result. Titles and names are no part of it, so they can be changed."""
        return _key_of(self.model_dump(exclude_defaults=True))

    @property
    def training_dtype(self) -> Literal["float32", "bfloat16"]:
        return self.arm.training_dtype or self.setup.dtype

    @property
    def training_key(self) -> str:
        """Jobs that evaluate the same trained model share this key, and so its run folder."""
        setup = self.setup
        fields: dict[str, Any] = {
            "model": setup.model,
            "dtype": self.training_dtype,
            "tasks": setup.train_on or [setup.task],
            "recipe": self.arm.recipe,
            "settings": self.arm.set,
            "seed": self.seed,
        }
        if setup.few_labels is not None:
            fields["rows"] = [setup.few_labels.unlabelled_rows, setup.questions, self.draw]
        return _key_of(fields)

    @property
    def evaluation_key(self) -> str:
        """Jobs that read different remedies from the same evaluation share this key."""
        return _key_of(self.model_dump(exclude_defaults=True, exclude={"arm": {"remedy"}}))


class StudyComparison(Settings):
    """Arms that are evaluated on the same questions. It makes one section of the tables."""

    title: str
    setup: Setup
    metrics: tuple[str, ...]
    """The columns of its tables."""
    baselines: tuple[str, ...] = ()
    """The arms that paired differences are taken from."""
    arms: dict[str, Arm]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for baseline in self.baselines:
            if baseline not in self.arms:
                raise ValueError(f"the baseline '{baseline}' is not an arm of '{self.title}'")
        for metric in self.metrics:
            if metric not in METRIC_TITLES:
                raise ValueError(f"'{metric}' is not among the metrics: {', '.join(METRIC_TITLES)}")
        needs_few_labels = any(arm.classifier or arm.predict for arm in self.arms.values())
        if needs_few_labels and self.setup.few_labels is None:
            raise ValueError(
                f"'{self.title}' has an arm with `classifier` or `predict`, which need setup.few_labels"
            )
        return self

    def jobs(self, arm_name: str) -> list[StudyJob]:
        arm = self.arms[arm_name]
        draws = self.setup.few_labels.draws if self.setup.few_labels else 1
        return [
            StudyJob(setup=self.setup, arm=arm, seed=seed, draw=draw)
            for draw in range(draws)
            for seed in range(arm.seeds)
        ]


class StudyPlan(Settings):
    comparisons: tuple[StudyComparison, ...]
    notes: dict[str, str] = Field(default_factory=dict)
    """By name, how a stored result was measured where its job would not repeat that exactly."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """Any table in the file may be `like` one under `[templates]`, with its own keys laid over it."""
        fields = read_toml(path)
        templates = fields.pop("templates", {})
        return cls.parse(_with_templates(fields, templates))

    def named_jobs(self) -> list[tuple[str, StudyJob]]:
        """Every job, named "title: arm". Every arm has its first run before any has a second."""
        return sorted(self._named_jobs(), key=lambda named: (named[1].draw, named[1].seed))

    def _named_jobs(self) -> Iterator[tuple[str, StudyJob]]:
        for comparison in self.comparisons:
            for arm_name in comparison.arms:
                for job in comparison.jobs(arm_name):
                    yield f"{comparison.title}: {arm_name}", job


def _with_templates(value: Any, templates: Mapping[str, Any]) -> Any:
    if isinstance(value, list):
        return [_with_templates(entry, templates) for entry in value]
    if not isinstance(value, dict):
        return value
    table = {key: _with_templates(entry, templates) for key, entry in value.items() if key != "like"}
    if "like" not in value:
        return table
    if value["like"] not in templates:
        raise UserError(f"The plan has no template called '{value['like']}'.")
    return merge(_with_templates(templates[value["like"]], templates), table)


def _key_of(fields: Mapping[str, Any]) -> str:
    return digest(json.dumps(fields, sort_keys=True))[:_KEY_LENGTH]
