"""The README's and the walkthrough's commands run as written, but for the model and the size."""

import json
import re
import runpy
import shlex
import shutil
import sys
from io import StringIO
from pathlib import Path

import pytest

from conftest import QUICK, review_rows
from scripted import asked, serving

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOCAL_URL = re.compile(r"http://(localhost|127\.0\.0\.1):8000/v1")
SMALL = [f"--set={key}={value}" for key, value in (QUICK | {"rollout.iterations": 2}).items()]


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def write_csv(name, rows):
    lines = [",".join(rows[0]), *(",".join(row.values()) for row in rows)]
    Path(name).write_text("\n".join(lines) + "\n")


@pytest.fixture
def follow(base, cli, tmp_path, monkeypatch):
    """Runs a page's blocks in order, with a tiny model and a scripted server. Returns Python's variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")

    def run_line(line):
        words = shlex.split(line.replace("$MODEL", str(base)), comments=True)
        if words[0] == "sio":
            code, output = cli(*words[1:], *(SMALL if words[1] == "train" else ()))
            assert code == 0, f"{line}\n{output}"
        elif words[0] == "echo":
            _, text, _, _, script, *arguments = words
            monkeypatch.setattr(sys, "stdin", StringIO(text))
            monkeypatch.setattr(sys, "argv", [script, *arguments])
            monkeypatch.syspath_prepend(Path(script).parent)
            runpy.run_path(script, run_name="__main__")
            del sys.modules["prompt_format"]
        else:  # the scripted server stands in for llama.cpp
            assert line == f"MODEL={MODEL}" or "llama" in line

    def run_page(page, script):
        variables = {}
        with serving(script) as url:
            for language, code in blocks(page):
                code = LOCAL_URL.sub(url, code)
                if language == "python":
                    exec(code.replace(MODEL, str(base)), variables)
                else:
                    for line in code.splitlines():
                        run_line(line)
            if "client" in variables:
                request = json.loads(Path("log.jsonl").read_text().splitlines()[0])
                variables["reply"] = variables["client"].chat.completions.create(
                    **request.get("request", request)
                )
        return variables

    return run_page


@pytest.mark.slow
def test_the_readme(follow):
    shutil.copy(ROOT / "examples" / "logs" / "rag.jsonl", "log.jsonl")
    write_csv("tickets.csv", review_rows(80))
    write_csv("new-tickets.csv", [{"text": f"new {n}"} for n in range(3)])

    def first_words_of_the_first_document(body):
        text = "\n".join(message["content"] for message in body["messages"])
        return " ".join(re.search(r'(?:\[1\]|index="1">)\s*(.*)', text)[1].split()[:3])

    variables = follow("README.md", first_words_of_the_first_document)
    assert json.loads(Path("audit/metrics.json").read_text())["verdict"]["finding"] == "sensitive"
    assert variables["reply"].sio["review"]
    assert len(Path("answers.csv").read_text().splitlines()) == 1 + 3
    assert Path("model/model.safetensors").is_file()


@pytest.mark.slow
def test_the_walkthrough(follow):
    turns = [("system", "Say good or bad.")]
    for n, label in enumerate(["good", "bad", "bad", "good"]):
        turns += [("user", f"example {n}"), ("assistant", label)]
    Path("prompt.json").write_text(json.dumps([{"role": role, "content": text} for role, text in turns]))
    write_csv("tickets.csv", [{"text": row["text"]} for row in review_rows(60)])

    served = []
    follow("docs/walkthrough.md", lambda body: served.append(asked(body)) or "good")
    assert [len(Path(name).read_text().splitlines()) for name in ("before.csv", "after.csv")] == [61, 61]
    assert served == ["I was charged twice for one coffee"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
