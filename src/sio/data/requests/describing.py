"""Says what was found in a log, and shows a request before and after, so that a wrong split is seen."""

from itertools import zip_longest

from sio.data.invalid_rows import first_few
from sio.data.requests.sampling import LogSample
from sio.prompts.logged import plain_messages, transcript
from sio.prompts.message_template import Json

_LINE_LENGTH = 160
_MAX_LINES = 24
_CONTEXT_LINES = 4


def describe_log(sample: LogSample) -> list[str]:
    """Returns the lines to print."""
    lists = [request.prompt.request_list for request in sample.requests if request.prompt.request_list]
    lengths = sorted({len(request_list.items) for request_list in lists})
    length = f"{lengths[0]} to {lengths[-1]}" if len(lengths) > 1 else lengths[0]
    with_list = sample.requests_by_kind[sample.list_name]
    lines = [f"{with_list:,} of {sample.total:,} requests have a list of {length} {sample.list_name}."]
    if not sample.is_whole:
        lines.append(f"A random sample of {len(lists):,} is kept.")
    elif len(lists) < with_list:
        lines.append(f"{with_list - len(lists):,} repeat an earlier prompt, which is kept once.")
    for kind, count in sample.requests_by_kind.most_common():
        if kind != sample.list_name:
            lines.append(f"{count:,} have a list of {kind}, which --list {kind} would reorder.")
    if sample.models:
        lines.append(f"Models named in the log: {first_few(sample.models, ', ')}")

    example = lists[0]
    reverse_order = example.allowed_order(range(len(example.items))[::-1])
    before, after = _around_changes(_lines(example.body), _lines(example.reordered(reverse_order)))
    lines.append(f"{sample.requests[0].logged.place} has its list in {example.where}. As logged:")
    return [*lines, *before, "With the list reversed:", *after]


def _lines(body: Json) -> list[str]:
    lines = transcript(plain_messages(body)).splitlines()
    functions = [tool.get("function") for tool in body.get("tools") or () if isinstance(tool, dict)]
    names = [str(function.get("name")) for function in functions if isinstance(function, dict)]
    return [*lines, f"tools: {', '.join(names)}"] if names else lines


def _around_changes(before: list[str], after: list[str]) -> tuple[list[str], list[str]]:
    changed = [index for index, (old, new) in enumerate(zip_longest(before, after)) if old != new] or [0]
    start = max(0, changed[0] - _CONTEXT_LINES)
    stop = changed[-1] + 1 + _CONTEXT_LINES
    return _excerpt(before, start, stop), _excerpt(after, start, stop)


def _excerpt(lines: list[str], start: int, stop: int) -> list[str]:
    """A wrong split shows at the list's two ends, so it is the middle that is cut."""
    shown = lines[start:stop]
    if len(shown) > _MAX_LINES:
        shown = [*shown[: _MAX_LINES // 2], "...", *shown[-_MAX_LINES // 2 :]]
    if start > 0:
        shown.insert(0, "...")
    if stop < len(lines):
        shown.append("...")
    return [f"  | {_shortened(line)}".rstrip() for line in shown]


def _shortened(line: str) -> str:
    half = _LINE_LENGTH // 2
    return line if len(line) <= _LINE_LENGTH else f"{line[:half]} ... {line[-half:]}"
