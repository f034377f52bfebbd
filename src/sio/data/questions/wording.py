"""Words a row as the text that a model sees, for any order of its items."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sio.data.questions import templates
from sio.data.questions.items import Items
from sio.data.tables import Row, cell_text
from sio.prompts.message_template import MESSAGE_BREAK
from sio.prompts.question import format_options


@dataclass(frozen=True)
class RowFormat:
    """How every row of one table becomes text."""

    template: str | None
    inputs: Mapping[str, str]
    """The column of each input, by the task's name for it. Without a template, they are the question."""
    other_messages: tuple[str, ...]
    """The templates of the prompt file's other messages, if rows fill any of them in."""
    template_columns: Mapping[str, str]
    """The column that each name in those templates stands for."""
    keeps_outer_space: bool
    """Whether the space at the ends of the rendered template is kept, as it is for a prompt file."""

    @property
    def requested_fields(self) -> frozenset[str]:
        """The fields of items that the templates ask for by name."""
        return templates.fields_in(self.template or "").union(*map(templates.fields_in, self.other_messages))


@dataclass(frozen=True)
class Wording:
    """Calling it with an order of the items returns the row's text. It is a class so that it pickles."""

    row_format: RowFormat
    row: Row
    items: Items | None
    positions: tuple[str, ...]
    options: tuple[str, ...]

    def __call__(self, order: Sequence[int]) -> str:
        row_format = self.row_format
        cells = self._template_cells(order) if self._uses_templates else {}
        if row_format.template is None:
            stem = self._default_stem(order)
        else:
            stem = templates.render(row_format.template, cells, self.row.place)
            if not (row_format.keeps_outer_space and stem.strip()):
                stem = stem.strip()
        if not stem:
            return ""
        others = [templates.render(source, cells, self.row.place) for source in row_format.other_messages]
        return MESSAGE_BREAK.join([*others, stem + format_options(self.options)])

    def with_list(self, values: Sequence[Any]) -> str:
        """Returns the row's text with these values as its items."""
        assert self.items is not None
        return replace(self, items=self.items.with_values(values))(range(len(values)))

    @property
    def accepts_any_list(self) -> bool:
        if self.items is None or self.positions or self.options:
            return False
        return not self._uses_templates or isinstance(self.items.cell, list) or self.items.are_parallel_lists

    @property
    def _uses_templates(self) -> bool:
        return self.row_format.template is not None or bool(self.row_format.other_messages)

    def _template_cells(self, order: Sequence[int]) -> dict[str, Any]:
        cells = dict(self.row.cells)
        if self.items:
            cells |= self.items.cells(order, self.row_format.requested_fields)
        for name, column in self.row_format.template_columns.items():  # a name may differ in case
            if column in cells:
                cells[name] = cells[column]
        return cells

    def _default_stem(self, order: Sequence[int]) -> str:
        """Numbered items come before the input, and items with position labels after it."""
        inputs = self.row_format.inputs
        lines = []
        for name, column in inputs.items():
            if text := cell_text(self.row.cells.get(column)):
                lines.append(f"{name}: {text}" if len(inputs) > 1 else text)
        stem = "\n".join(lines)
        if self.items is None or (inputs and not stem):
            return stem
        if set(self.items.columns) <= set(self.row_format.template_columns.values()):
            return stem  # another message shows the items
        item_lines = self.items.format_list(order, self.positions)
        parts = (stem, item_lines) if self.positions else (item_lines, stem)
        return "\n\n".join(filter(None, parts))
