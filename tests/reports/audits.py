"""Made-up audits, one for each kind of answer, of scripted models whose flips are known."""

import json
import re
from functools import cache

from scripted import asked, audit

MARKUP = '"><img src=x onerror=alert(1)>'
QUESTIONS = 24
SWAYED = range(0, QUESTIONS, 3)
"""The numbers of the questions on which the models below are swayed by order."""
COLOURS = ["blue", "green", "red", "yellow"]


def _rooms(**columns):
    return [
        {
            "question": f"What colour is the door of room {n}?",
            "docs": [f"Note: room {n} has a {COLOURS[n % 4]} door.", "Visitors sign in.", "The lift is old."],
            **{name: cell(n) for name, cell in columns.items()},
        }
        for n in range(QUESTIONS)
    ]


def _room(body):
    return int(re.search(r"door of room (\d+)", asked(body))[1])


def _numbered(body):
    return {text: number for number, text in re.findall(r"^\[(\d+)\] (.*)$", asked(body), re.MULTILINE)}


def _note_position(body):
    return next(int(number) for text, number in _numbered(body).items() if text.startswith("Note"))


def labels(out, labelled=True):
    names = [MARKUP, *(f"a_rather_long_name_for_intent_number_{n}" for n in range(76))]

    def script(body):
        number = int(asked(body).split()[0])
        is_swayed = number % 3 == 0 and body["messages"][1]["content"] == "a"
        return names[(number + is_swayed) % len(names)]

    rows = [{"text": f"{n} {MARKUP} {'x' * 90}", "label": name} for n, name in enumerate(names)]
    if not labelled:
        rows = [{"text": row["text"]} for row in rows[:QUESTIONS]]
    demos = [{"text": text, "label": names[1]} for text in "ab"]
    return audit(script, test_data=rows, demos=demos, labels=names, out=out)


def unlabelled(out):
    return labels(out, labelled=False)


def judge(out):
    rows = [
        {"question": f"Which is better, {n}?", "a": f"Careful {n}", "b": f"Hasty {n}", "label": "A"}
        for n in range(QUESTIONS)
    ]

    def script(body):
        text = asked(body)
        prefers_first = int(re.search(r"better, (\d+)", text)[1]) in SWAYED
        verdict = "A" if prefers_first or text.index("Careful") < text.index("Hasty") else "B"
        return f"{'I have weighed both answers with care. ' * 10}\n\nMy final verdict: [[{verdict}]]"

    return audit(script, test_data=rows, reorder="a,b", positions="A,B", out=out)


def ranking(out):
    def script(body):
        if _room(body) in SWAYED:
            return "[1] > [2] > [3]"
        return " > ".join(f"[{number}]" for _, number in sorted(_numbered(body).items()))

    return audit(script, test_data=_rooms(), reorder="docs", out=out)


def score(out):
    def script(body):
        bonus = 2 if _room(body) in SWAYED and _note_position(body) == 1 else 0
        return f"The passages cover some of the points.\nScore: {_room(body) % 7 + bonus}/10"

    return audit(script, test_data=_rooms(), reorder="docs", out=out)


def tool(out):
    tools = [{"name": name, "description": name, "parameters": {}} for name in ("search", "news", "mail")]
    rows = [{"request": f"Find hotel {n}", "tools": tools, "label": "search"} for n in range(QUESTIONS)]

    def script(body):
        is_swayed = int(asked(body).split()[-1]) in SWAYED
        name = body["tools"][0]["function"]["name"] if is_swayed else "search"
        function = {"name": name, "arguments": json.dumps({"limit": 5})}
        return {"message": {"tool_calls": [{"function": function}]}, "finish_reason": "tool_calls"}

    return audit(script, test_data=rows, reorder="tools", out=out)


def meaning(out):
    """The server also acts as the `--judge`, so that no comparer has to be loaded."""

    def script(body):
        if body["model"] == "judge":
            yes, no = ("correct", "incorrect") if "INCORRECT" in json.dumps(body) else ("same", "different")
            return yes if sum(colour in asked(body) for colour in COLOURS) == 1 else no
        room = _room(body)
        position = _note_position(body)
        colour = COLOURS[(room + (room in SWAYED and position == 3)) % 4]
        return f"The door of room {room} is {'painted ' if position == 2 else ''}{colour} [{position}]."

    rows = _rooms(answer=lambda n: COLOURS[n % 4])
    return audit(script, test_data=rows, reorder="docs", judge="judge", out=out)


AUDITS = {make.__name__: make for make in (labels, unlabelled, judge, ranking, score, tool, meaning)}


@cache
def audited(kind, root):
    """Runs each audit once for all the tests, in a folder whose name holds a space and markup."""
    return AUDITS[kind](root / "Ann Lee" / f"<b>{kind}")
