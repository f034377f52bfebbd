"""Results in a notebook, and as a DataFrame."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from sio.support.errors import UserError

Rows = Sequence[Mapping[str, Any]]


def as_html(title: str, *parts: str | Rows, texts: Iterable[str] = (), warnings: Iterable[str] = ()) -> str:
    """Each part is a paragraph or a table, and `texts` keep their spacing. All of it is shown as text."""
    blocks = [f"<p><b>{_text(title)}</b></p>"]
    blocks += [f"<p>{_text(own)}</p>" if isinstance(own, str) else _table(own) for own in parts if own]
    blocks += [f'<pre style="white-space: pre-wrap">{_text(own)}</pre><hr>' for own in texts]
    blocks += [f"<p><b>Warning:</b> {_text(own)}</p>" for own in warnings]
    # The classes keep a notebook from typesetting what stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


def as_frame(rows: Rows, index: str | None = None, columns: Sequence[str] | None = None) -> Any:
    try:
        import pandas
    except ImportError:
        raise UserError("to_pandas needs pandas: pip install pandas.") from None
    frame = pandas.DataFrame(list(rows), columns=columns)
    return frame.set_index(index) if index and rows else frame


def short(name: str, **fields: object) -> str:
    """A repr that leaves out what is unknown."""
    return f"{name}({', '.join(f'{key}={_cell(own)}' for key, own in fields.items() if own is not None)})"


def _table(rows: Rows) -> str:
    def line(tag: str, cells: Iterable[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{_text(_cut(_cell(own)))}</{tag}>" for own in cells) + "</tr>"

    columns = list(dict.fromkeys(column for row in rows for column in row))
    body = "".join(line("td", map(row.get, columns)) for row in rows)
    return f"<table><thead>{line('th', columns)}</thead><tbody>{body}</tbody></table>"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}" if value == 0 or abs(value) >= 0.01 else f"{value:.2g}"
    return "" if value is None else str(value)


def _cut(text: str) -> str:
    return text if len(text) <= 200 else text[:200] + "..."


def _text(text: str) -> str:
    return escape(text).encode(errors="replace").decode()  # half a character cannot be sent to a browser
