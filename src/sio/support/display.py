"""This module shows results in a notebook: as HTML, as a DataFrame, and as a short repr."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any

from sio.support.errors import UserError

Rows = Sequence[Mapping[str, Any]]

_MAX_CELL_CHARACTERS = 200
_SMALLEST_WITH_FIXED_DECIMALS = 0.01

# The classes keep a notebook from typesetting what stands between two dollar signs.
_HTML = """\
<div class="tex2jax_ignore mathjax_ignore">
<p><b>{{ title }}</b></p>
{% for part in parts if part %}
  {% if part is string %}
<p>{{ part }}</p>
  {% else %}
    {% set columns = part | columns %}
<table>
<thead><tr>{% for column in columns %}<th>{{ column | cell }}</th>{% endfor %}</tr></thead>
<tbody>
    {% for row in part %}
<tr>{% for column in columns %}<td>{{ row.get(column) | cell }}</td>{% endfor %}</tr>
    {% endfor %}
</tbody>
</table>
  {% endif %}
{% endfor %}
{% for text in texts %}
<pre style="white-space: pre-wrap">{{ text }}</pre><hr/>
{% endfor %}
{% for warning in warnings %}
<p><b>Warning:</b> {{ warning }}</p>
{% endfor %}
</div>
"""


def as_html(title: str, *parts: str | Rows, texts: Iterable[str] = (), warnings: Iterable[str] = ()) -> str:
    """Returns HTML in which each part is a paragraph or a table, and `texts` keep their spacing.

    Everything is escaped, so a user's text is never taken for markup.
    """
    html = _template().render(title=title, parts=parts, texts=texts, warnings=warnings)
    return html.encode(errors="replace").decode()  # half a character cannot be sent to a browser


def as_frame(rows: Rows, index: str | None = None, columns: Sequence[str] | None = None) -> Any:
    try:
        import pandas
    except ImportError:
        raise UserError("to_pandas needs pandas: pip install pandas.") from None
    frame = pandas.DataFrame(list(rows), columns=columns)
    return frame.set_index(index) if index and rows else frame


def short_repr(name: str, **fields: object) -> str:
    """Returns a repr such as `Evaluation(questions=50, accuracy=0.840)`. A field that is None is omitted."""
    shown = [f"{key}={_format_value(value)}" for key, value in fields.items() if value is not None]
    return f"{name}({', '.join(shown)})"


@cache
def _template() -> Any:
    from jinja2 import Environment  # imported here, since only a notebook needs it

    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(cell=_format_cell, columns=_columns_of)
    return environment.from_string(_HTML)


def _columns_of(rows: Rows) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(rows)))


def _format_cell(value: object) -> str:
    text = _format_value(value)
    return text if len(text) <= _MAX_CELL_CHARACTERS else f"{text[:_MAX_CELL_CHARACTERS]}..."


def _format_value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2g}" if 0 < abs(value) < _SMALLEST_WITH_FIXED_DECIMALS else f"{value:.3f}"
    return "" if value is None else str(value)
