"""The ways in which frameworks and people write a list into a request.

Each style writes a request from a list of texts, as the application would. So the truth about any order is
known: it is the request that the style writes from the texts in that order.
"""

import json
from collections.abc import Callable
from string import ascii_uppercase
from typing import NamedTuple

QUESTION = "When does the ferry leave?"


class ListStyle(NamedTuple):
    name: str
    write: Callable
    doubtful: bool = False
    multiline: bool = True
    """Whether an item may have several lines."""
    delimited: bool = False
    """Whether an item's end is marked, so that it may hold anything."""


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def user(text):
    return {"model": "m", "messages": [message("system", "Be brief."), message("user", text)]}


def system(text):
    return {"model": "m", "messages": [message("system", text), message("user", QUESTION)]}


def joined(template, texts, separator="\n\n", first=1):
    return separator.join(
        template.format(number=index + first, letter=ascii_uppercase[index], text=text, size=len(text) + 50)
        for index, text in enumerate(texts)
    )


def tool(name):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}


def agent(result):
    call = {"id": "c1", "type": "function", "function": {"name": "search", "arguments": "{}"}}
    messages = [
        message("user", QUESTION),
        message("assistant", None, tool_calls=[call]),
        message("tool", result, tool_call_id="c1"),
    ]
    return {"messages": messages, "tools": [tool("search"), tool("book")]}


def parts(texts):
    return user([{"type": "text", "text": text} for text in (*texts, QUESTION)])


def rank_gpt(texts):
    messages = [
        message("system", "You rank passages."),
        message("user", f"Passages follow, each with a number in []. Rank them for query: {QUESTION}"),
        message("assistant", "Okay, please provide the passages."),
    ]
    for number, text in enumerate(texts, 1):
        messages += [
            message("user", f"[{number}] {text}"),
            message("assistant", f"Received passage [{number}]."),
        ]
    return {"messages": [*messages, message("user", f"Search Query: {QUESTION}\nRank the passages above.")]}


def demonstration_turns(texts):
    messages = [message("system", "Label each review.")]
    for text in texts:
        messages += [message("user", f"Review: {text}"), message("assistant", f"label{len(text)}")]
    return {"messages": [*messages, message("user", f"Review: {QUESTION}")]}


def llama_index(context):
    rule = "-" * 21
    return user(
        f"Context information is below.\n{rule}\n{context}\n{rule}\n"
        f"Given the context information alone, answer the query.\nQuery: {QUESTION}\nAnswer: "
    )


def llama_index_citations(texts, metadata=""):
    sources = joined(metadata + "Source {number}:\n{text}\n", texts)
    return user(
        "Cite the sources by their numbers. For example:\nSource 1:\nTea is hot.\nSource 2:\nIce is cold.\n"
        "Query: What is cold?\nAnswer: Ice [2].\nBelow are several numbered sources of information:"
        f"\n------\n{sources}\n------\nQuery: {QUESTION}\nAnswer: "
    )


def lettered(template, texts, opening, closing="", separator="\n\n"):
    return user(f"{opening}{joined(template, texts, separator)}{closing}")


def alpaca_eval(texts):
    outputs = ",\n".join(
        f'    {{\n        "model_identifier": "{label}",\n        "output": """{text}"""\n    }}'
        for label, text in zip("mM", texts, strict=True)
    )
    return user(f"## Model Outputs\n\n{{\n{outputs}\n}}\n\n## Task\n\nName the better model, m or M.")


def llm_bar(texts):
    first, second = texts
    return user(
        f"# Instruction:\n{QUESTION}\n\n# Output (a):\n{first}\n\n# Output (b):\n{second}\n\n"
        "# Which is better, Output (a) or Output (b)? Name one:"
    )


def documents(template, separator="\n\n", opening="", closing=f"\n\nQuestion: {QUESTION}", first=1):
    return lambda texts: user(f"{opening}{joined(template, texts, separator, first)}{closing}")


def responses(template, closing=""):
    return documents(template, opening=f"[User Question]\n{QUESTION}\n\n", closing=closing)


ANTHROPIC_DOCUMENT = (
    '  <document index="{number}">\n    <source>{size}.txt</source>\n'
    "    <document_content>\n{text}\n    </document_content>\n  </document>"
)
MT_BENCH = "[The Start of Assistant {letter}'s Answer]\n{text}\n[The End of Assistant {letter}'s Answer]"
ARENA_HARD = MT_BENCH.replace("[", "<|").replace("]", "|>")
MT_BENCH_TURNS = (
    "<|The Start of Assistant {letter}'s Conversation with User|>\n\n### User:\nHi\n\n"
    "### Assistant {letter}:\n{text}\n\n<|The End of Assistant {letter}'s Conversation with User|>"
)
STUFF = "Use the following pieces of context to answer the question at the end."

STYLES = {
    "anthropic documents": ListStyle(
        "documents",
        documents(ANTHROPIC_DOCUMENT, "\n", "Read the <document> tags.\n<documents>\n", "\n</documents>"),
        delimited=True,
    ),
    "tags on one line": ListStyle(
        "documents", documents('<doc id="{number}" n="{size}">{text}</doc>', "", first=0)
    ),
    "numbered tags": ListStyle("documents", documents("<passage_{number}>\n{text}\n</passage_{number}>")),
    "brackets": ListStyle("documents", documents("[{number}] {text}")),
    "brackets from 0": ListStyle("documents", documents("[{number}] {text}", "\n", first=0), multiline=False),
    "windows line ends": ListStyle(
        "documents", documents("[{number}] {text}", "\r\n\r\n", closing="\r\n\r\nQuestion: Why?")
    ),
    "headings and rules": ListStyle("documents", documents("### Document {number}\n{text}", "\n\n---\n\n")),
    "titles": ListStyle("documents", documents("Document [{number}](Title: T{size}) {text}", "\n")),
    "plain numbers": ListStyle(
        "documents", documents("{number}. {text}", "\n", "Search results:\n"), multiline=False
    ),
    "bullets": ListStyle("documents", documents("- {text}", "\n", "Context:\n"), multiline=False),
    "in the system prompt": ListStyle(
        "documents", lambda texts: system(joined("Source {number}: {text}", texts))
    ),
    "haystack numbered": ListStyle(
        "documents", documents("Document[{number}]:\n{text}", opening="Documents:\n")
    ),
    "haystack": ListStyle(
        "documents", documents("    {text}", opening="Answer the question.\n\nContext:\n\n"), doubtful=True
    ),
    "langchain": ListStyle("documents", documents("{text}", opening=f"{STUFF}\n\n"), doubtful=True),
    "langchain chat": ListStyle(
        "documents", lambda texts: system(f"{STUFF}\n----------------\n" + "\n\n".join(texts)), doubtful=True
    ),
    "langchain hub": ListStyle(
        "documents",
        documents("{text}", opening=f"{STUFF}\nQuestion: {QUESTION} \nContext: ", closing=" \nAnswer:"),
        doubtful=True,
    ),
    "langchain sources": ListStyle(
        "documents",
        documents(
            "Content: {text}\nSource: {size}",
            opening="QUESTION: Why?\n=====\nContent: a\nSource: 1\nContent: b\nSource: 2\n=====\n"
            f"FINAL ANSWER: So.\n\nQUESTION: {QUESTION}\n=====\n",
            closing="\n=====\nFINAL ANSWER:",
        ),
    ),
    "langchain retriever tool": ListStyle(
        "documents", lambda texts: agent(joined("Source: {size}.md\nContent: {text}", texts))
    ),
    "llamaindex": ListStyle("documents", lambda texts: llama_index("\n\n".join(texts)), doubtful=True),
    "llamaindex metadata": ListStyle(
        "documents", lambda texts: llama_index(joined("file_path: {size}.md\n\n{text}", texts))
    ),
    "llamaindex citations": ListStyle("documents", llama_index_citations),
    "llamaindex citations with metadata": ListStyle(
        "documents", lambda texts: llama_index_citations(texts, "file_path: {size}.md\n\n")
    ),
    "rankgpt": ListStyle("documents", rank_gpt, delimited=True),
    "marked parts": ListStyle(
        "documents",
        lambda texts: parts(f"[{number}] {text}" for number, text in enumerate(texts, 1)),
        delimited=True,
    ),
    "tagged parts": ListStyle(
        "documents",
        lambda texts: parts(f'<doc index="{number}">{text}</doc>' for number, text in enumerate(texts, 1)),
        delimited=True,
    ),
    "plain parts": ListStyle("documents", parts, doubtful=True),
    "tool result": ListStyle(
        "documents",
        lambda texts: agent(json.dumps([{"id": len(text) + 50, "text": text} for text in texts])),
        delimited=True,
    ),
    "ranked tool result": ListStyle(
        "documents",
        lambda texts: agent(
            json.dumps({"results": [{"text": text, "rank": n} for n, text in enumerate(texts, 1)]}, indent=3)
        ),
        delimited=True,
    ),
    "options": ListStyle(
        "options", documents("{letter}. {text}", "\n", f"{QUESTION}\n", "\nAnswer:"), multiline=False
    ),
    "options after solved ones": ListStyle(
        "options",
        documents(
            "({letter}) {text}", "\n", f"1+1?\n(A) 2\n(B) 3\nAnswer: A\n\n{QUESTION}\n", "\nOne letter only."
        ),
        multiline=False,
    ),
    "mt-bench": ListStyle("responses", responses(MT_BENCH), delimited=True),
    "mt-bench turns": ListStyle("responses", responses(MT_BENCH_TURNS), delimited=True),
    "arena-hard": ListStyle("responses", responses(ARENA_HARD), delimited=True),
    "alpacaeval": ListStyle("responses", alpaca_eval, delimited=True),
    "llmbar": ListStyle("responses", llm_bar),
    "plain responses": ListStyle(
        "responses", responses("Response {letter}:\n{text}", "\n\nWhich is better?")
    ),
    "tagged responses": ListStyle(
        "responses", responses("<response_{letter}>\n{text}\n</response_{letter}>")
    ),
    "demonstration turns": ListStyle("demonstrations", demonstration_turns, delimited=True),
    "demonstration blocks": ListStyle(
        "demonstrations",
        documents("Input: {text}\nOutput: {size}", closing=f"\n\nInput: {QUESTION}\nOutput:"),
    ),
    "tools": ListStyle(
        "tools", lambda texts: user(QUESTION) | {"tools": list(map(tool, texts))}, delimited=True
    ),
}
