"""Takes a seeded random sample of a log's requests in one pass, and counts those that cannot be used.

A task is of one kind of list. Which kind is the commonest is known only at the end of the log, so a sample is
kept for each. Memory then depends on the size of the sample, and not on that of the log.
"""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from sio.data.task import Task
from sio.logs import LoggedRequest, RequestList, SkippedRequest, choose_list, find_lists, read_log
from sio.prompts.logged import LoggedPrompt, has_media
from sio.prompts.question import sample_rank
from sio.support.errors import UserError

HAS_MEDIA = "it has an image or another part that is not text, which only a server can be sent"
TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")

_DEFAULT_TEMPERATURE = 1.0
"""What OpenAI's and Anthropic's APIs use for a request that states none."""
_MAX_REASONS_SHOWN = 8


class ListedRequest(NamedTuple):
    """A logged request, with the list that is to be reordered."""

    logged: LoggedRequest
    prompt: LoggedPrompt


class RequestLists(NamedTuple):
    """The lists in one request."""

    usable: dict[str, RequestList]
    """The likeliest list of each kind, and the likeliest kind first."""
    doubtful: str | None = None
    """The kind of the likeliest doubtful list."""


@dataclass(frozen=True)
class LogSample:
    """Some or all of the requests that have one kind of list, in a seeded random order."""

    name: str
    list_name: str
    requests: list[ListedRequest]
    total: int
    """How many records the log has."""
    requests_by_kind: Counter[str]
    """How many of them have each kind of list. A repeated request counts each time."""
    is_whole: bool
    left_out: list[str]
    """For each reason, a sentence on the requests that it leaves out."""

    @property
    def models(self) -> list[str]:
        return sorted({str(model) for model in self._values("model") if model})

    @property
    def temperature(self) -> float:
        """The commonest temperature."""
        counts = Counter(
            value if isinstance(value, int | float) and value >= 0 else _DEFAULT_TEMPERATURE
            for value in self._values("temperature")
        )
        return float(max(sorted(counts), key=counts.__getitem__))

    @property
    def max_new_tokens(self) -> int | None:
        """The highest limit on new tokens, or None if some request has none."""
        limits = [token_limit(request.logged.body) for request in self.requests]
        return None if None in limits else max(filter(None, limits))

    def _values(self, field: str) -> list[Any]:
        return [request.logged.body.get(field) for request in self.requests]


@dataclass
class _Reservoir:
    """Keeps the distinct requests of the lowest rank, which is a random number that their content seeds."""

    size: int | None
    seed: int
    has_overflowed: bool = False
    _heap: list[tuple[int, str]] = field(default_factory=list)
    _requests: dict[str, ListedRequest] = field(default_factory=dict)

    def add(self, request: ListedRequest) -> None:
        key = request.prompt.key
        if key in self._requests:
            return
        self._requests[key] = request
        heapq.heappush(self._heap, (-sample_rank(key, self.seed), key))
        if self.size is not None and len(self._heap) > self.size:
            self.has_overflowed = True
            _, dropped = heapq.heappop(self._heap)
            del self._requests[dropped]

    def in_order(self) -> list[ListedRequest]:
        return [self._requests[key] for _, key in sorted(self._heap, reverse=True)]


class _Contents(NamedTuple):
    """What a record holds. Records are counted by this, to say at the end why each was left out."""

    fault: str | None = None
    kinds: tuple[str, ...] = ()
    doubtful: str | None = None


def sample_log(task: Task, size: int | None, seed: int, keeps_media: bool) -> LogSample:
    """Reads the task's log.

    Args:
        task: Names the log, and perhaps the list.
        size: The most requests to keep, or None for all.
        seed: Seeds the sample and its order.
        keeps_media: Whether the model can be sent images and the like.
    """
    path = Path(task.requests or "")
    reservoirs: dict[str, _Reservoir] = defaultdict(lambda: _Reservoir(size, seed))
    counts: Counter[_Contents] = Counter()
    first_places: dict[_Contents, str] = {}
    for entry in read_log(path):
        if isinstance(entry, SkippedRequest):
            contents = _Contents(entry.reason)
        elif not keeps_media and has_media(entry.body):
            contents = _Contents(HAS_MEDIA)
        else:
            lists = lists_to_reorder(entry.body, task.list)
            contents = _Contents(None, tuple(lists.usable), lists.doubtful)
            for name, request_list in lists.usable.items():
                if task.reorder in (None, (name,)):
                    prompt = LoggedPrompt(entry.body, request_list)
                    reservoirs[name].add(ListedRequest(entry, prompt))
        counts[contents] += 1
        first_places.setdefault(contents, entry.place)

    list_name = task.reorder[0] if task.reorder else _commonest_kind(counts)
    left_out = _left_out(counts, first_places, list_name, task.list)
    if list_name is None or list_name not in reservoirs:
        advice = "--list names a kind of list, or gives a regular expression for one item."
        details = [*left_out, advice] if left_out else ["It is empty."]
        raise UserError(" ".join([f"{path.name} has no request with a list to reorder.", *details]))
    chosen = reservoirs[list_name]
    return LogSample(
        path.name,
        list_name,
        chosen.in_order(),
        total=counts.total(),
        requests_by_kind=_requests_by_kind(counts),
        is_whole=not chosen.has_overflowed,
        left_out=left_out,
    )


def lists_to_reorder(body: dict[str, Any], which: str | None) -> RequestLists:
    """Returns the list that `which` names, as `--list` does, or else all that are not doubtful."""
    candidates = find_lists(body) if which is None else filter(None, [choose_list(body, which)])
    usable: dict[str, RequestList] = {}
    doubtful = None
    for candidate in filter(_has_another_order, candidates):
        if candidate.doubtful and which is None:
            doubtful = doubtful or candidate.name
        else:
            usable.setdefault(candidate.name, candidate)
    return RequestLists(usable, doubtful)


def token_limit(body: Any) -> int | None:
    limits = (body.get(name) for name in TOKEN_LIMITS)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def _has_another_order(request_list: RequestList) -> bool:
    items = request_list.items
    return any(len({items[index] for index in group}) > 1 for group in request_list.movable_groups)


def _commonest_kind(counts: Counter[_Contents]) -> str | None:
    """Each request votes for its likeliest list. A tie goes to the kind that more requests have at all."""
    votes: Counter[str] = Counter()
    for contents, count in counts.items():
        if contents.kinds:
            votes[contents.kinds[0]] += count
    totals = _requests_by_kind(counts)
    return max(sorted(votes), key=lambda kind: (votes[kind], totals[kind]), default=None)


def _requests_by_kind(counts: Counter[_Contents]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for contents, count in counts.items():
        totals.update(dict.fromkeys(contents.kinds, count))
    return totals


def _left_out(
    counts: Counter[_Contents], first_places: dict[_Contents, str], list_name: str | None, which: str | None
) -> list[str]:
    by_reason: Counter[str] = Counter()
    places: dict[str, str] = {}
    for contents, count in counts.items():
        if list_name not in contents.kinds:
            reason = _reason(contents, which)
            by_reason[reason] += count
            places.setdefault(reason, first_places[contents])
    sentences = [
        f"Left out {count:,} of {counts.total():,} requests, the first at {places[reason]}: {reason}."
        for reason, count in by_reason.most_common(_MAX_REASONS_SHOWN)
    ]
    others = sum(count for _, count in by_reason.most_common()[_MAX_REASONS_SHOWN:])
    if others:
        sentences.append(f"Left out {others:,} more requests, for other reasons.")
    return sentences


def _reason(contents: _Contents, which: str | None) -> str:
    if contents.fault:
        return contents.fault
    if contents.doubtful:
        return (
            f"its list of {contents.doubtful} is doubtful. To reorder such lists, pass "
            f"--list {contents.doubtful}, and check the request that is shown before and after"
        )
    if contents.kinds:
        return f"its list is of {contents.kinds[0]}, which --list {contents.kinds[0]} would reorder"
    return "it has no list" if which is None else f"--list {which} finds no list in it"
