"""This module plots a run's training curves, as in the paper's Figures 3 and 4."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

_COLOUR = "#2563eb"
_SIZE_IN_INCHES = (4.2, 2.3)
_MARGINS = {"left": 0.19, "right": 0.97, "bottom": 0.2, "top": 0.92}
"""They leave room for the longest tick labels. Fitting them to each plot would double the time to draw it."""
_EXPONENTS_WRITTEN_OUT = (-2, 4)
_MAX_MARKED_POINTS = 25
_MAX_POINTS = 1000
_RATIO_FOR_LOG_SCALE = 30

# Each curve is one key of one event in the run's metrics log.
_CURVES = {
    "Disagreement, validation": ("validation", "disagreement"),
    "Accuracy, validation": ("validation", "accuracy"),
    "Self-Inconsistency, training": ("step", "si"),
    "Self-Inconsistency, validation": ("validation", "self_inconsistency"),
    "Mean reward, training": ("step", "reward"),
    "Cross-entropy, training": ("step", "sft"),
    "Accuracy reward, sampled": ("iteration", "accuracy_reward"),
    "Format reward, sampled": ("iteration", "format_reward"),
    "Distributional Inconsistency, training": ("step", "di"),
    "Calibrated Distributional Inconsistency, training": ("step", "calibrated_di"),
    "Top answer's share, validation": ("validation", "top_answer_share"),
}


def training_curves(log: Sequence[Mapping[str, Any]], kept_iteration: int) -> dict[str, str]:
    """Returns each curve that a run's log has, by its title, as the data URI of an SVG image."""
    curves = {}
    for title, (event, key) in _CURVES.items():
        lines = [line for line in log if line["event"] == event and line.get(key) is not None]
        if any(line[key] for line in lines):
            lines = lines[:: 1 + len(lines) // _MAX_POINTS]
            iterations = [line["iteration"] for line in lines]
            curves[title] = _plot(iterations, [line[key] for line in lines], kept_iteration)
    return curves


def _plot(iterations: Sequence[int], values: Sequence[float], kept_iteration: int) -> str:
    # matplotlib is slow to import, and only a run's report needs it.
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=_SIZE_IN_INCHES)
    axes = figure.subplots(gridspec_kw=_MARGINS)
    marker = "o" if len(values) <= _MAX_MARKED_POINTS else ""
    axes.plot(iterations, values, color=_COLOUR, linewidth=1.2, marker=marker)
    axes.axvline(kept_iteration, color="grey", linewidth=1, linestyle="--")
    axes.set_xlabel("Iteration")
    axes.locator_params("x", integer=True)
    axes.ticklabel_format(axis="y", scilimits=_EXPONENTS_WRITTEN_OUT)
    axes.spines[["top", "right"]].set_visible(False)
    if min(values) > 0 and max(values) > _RATIO_FOR_LOG_SCALE * min(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")  # the default typesets powers of ten, which is slow
        axes.minorticks_off()

    buffer = io.BytesIO()
    with rc_context({"svg.hashsalt": "sio"}):  # the same run then gives the same file
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
