"""Chooses what compares the meanings of free texts: the local default, or the language model of `--judge`."""

from collections.abc import Sequence
from functools import partial

from sio.answers.kinds import AnswerKind
from sio.backends import Backend, GenerationRequest
from sio.backends.server import ServerBackend
from sio.data.task import Task
from sio.data.task_data import TaskData
from sio.inference.calls import CachedModel
from sio.inference.models import ModelConfig, open_backend
from sio.meaning import Comparer, JudgeComparer, LocalComparer
from sio.prompts.question import Message, Question
from sio.storage.cache import ResponseCache
from sio.storage.evaluation import ComparerInfo

_MAX_NEW_TOKENS = 256
_SHARED_SETTINGS = {"device", "batch_tokens"}


def open_comparer(judge: str | None, config: ModelConfig, cache: ResponseCache | None) -> Comparer:
    """Returns the comparer for a job.

    A judge is on the job's server if it has one, and is otherwise local.
    """
    if judge is None:
        return LocalComparer()
    task = Task(kind="generation", answer="text", instruction="", shots=0)
    data = TaskData(task, AnswerKind(), [], [], [], [], [])
    backend: Backend
    if config.base_url is None:
        backend = open_backend(
            ModelConfig.of(model=judge, **config.model_dump(include=_SHARED_SETTINGS)), data
        )
    else:
        backend = ServerBackend(data, config.endpoint, judge)
    return JudgeComparer(judge, partial(_ask, CachedModel(backend, cache, namespace=f"judge {judge}")))


def describe_comparer(comparer: Comparer) -> ComparerInfo:
    return ComparerInfo.model_validate(comparer, from_attributes=True)


def _ask(model: CachedModel, conversations: Sequence[list[dict[str, str]]]) -> list[str]:
    requests = []
    for *earlier, last in conversations:
        system = "\n\n".join(turn["content"] for turn in earlier if turn["role"] == "system")
        history = tuple(
            Message(role=turn["role"], content=turn["content"])
            for turn in earlier
            if turn["role"] != "system"
        )
        question = Question(
            last["content"], system=system or None, history=history, place="the judge's question"
        )
        (prompt,) = model.backend.prompts(question, 1, _MAX_NEW_TOKENS, "judge")
        requests.append(GenerationRequest(prompt, temperature=0.0, seed=0))
    with model.backend.in_use():
        return [reply.text for reply in model.generate(requests, _MAX_NEW_TOKENS)]
