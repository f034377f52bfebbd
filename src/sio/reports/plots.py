"""Figures as SVG data URIs. No user's text is drawn, and an image cannot run anything."""

import base64
import io
from collections.abc import Mapping, Sequence

from matplotlib import rc_context
from matplotlib.figure import Figure

from sio.evaluation.metrics import METRICS
from sio.folders.evaluation import Estimate

_COLOURS = ("#2563eb", "#94a3b8")
_SHARES = ("flip_rate", "accuracy", "worst_variant_accuracy", "top_answer_share")


def shares_plot(series: Mapping[str, Mapping[str, Estimate]]) -> str:
    """The headline shares with their intervals, one bar for each series."""
    names = [name for name in _SHARES if all(metrics[name].value is not None for metrics in series.values())]
    figure = Figure(figsize=(8, 0.6 + 0.28 * len(names) * (len(series) + 0.7)), layout="constrained")
    axes = figure.subplots()
    height = 0.75 / len(series)
    for index, (label, metrics) in enumerate(series.items()):
        values, lows, highs = (
            [getattr(metrics[name], end) for name in names] for end in ("value", "low", "high")
        )
        places = [row + (index - (len(series) - 1) / 2) * height for row in range(len(names))]
        axes.barh(places, values, height, color=_COLOURS[len(series) - 1 - index], label=label)
        axes.hlines(places, lows, highs, color="#0f172a", linewidth=1.2)
    axes.set_yticks(range(len(names)), [METRICS[name].title for name in names])
    axes.set(xlim=(0, 1), ylim=(max(1, len(names)) - 0.5, -0.5))
    axes.xaxis.set_major_formatter("{x:.0%}")
    if len(series) > 1:
        figure.legend(loc="outside right upper", frameon=False)
    return _uri(figure)


def positions_plot(accuracies: Sequence[Estimate]) -> str:
    """Accuracy with its interval, by the position of the right item."""
    points = [(n, own.value, own.low, own.high) for n, own in enumerate(accuracies, 1) if own.n]
    places, values, lows, highs = zip(*points, strict=True)
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.vlines(places, lows, highs, color=_COLOURS[1], linewidth=2)
    axes.plot(places, values, color=_COLOURS[0], marker="o", clip_on=False)
    axes.set(
        ylim=(0, 1), xlim=(0.5, len(accuracies) + 0.5), xlabel="Position of the right item", ylabel="Accuracy"
    )
    axes.locator_params("x", integer=True)
    axes.yaxis.set_major_formatter("{x:.0%}")
    return _uri(figure)


def curves_plot(panels: Mapping[str, Sequence[tuple[float, float]]]) -> str:
    """One panel for each series of (iteration, value)."""
    rows = (len(panels) + 1) // 2
    figure = Figure(figsize=(8, 2.3 * rows), layout="constrained")
    for index, (title, points) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, 2, index)
        iterations, values = zip(*points, strict=True)
        axes.plot(
            iterations, values, color=_COLOURS[0], linewidth=1.2, marker="o" if len(points) < 25 else ""
        )
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_xlabel("Iteration")
        if min(values) > 0 and max(values) > 30 * min(values):
            axes.set_yscale("log")
    return _uri(figure)


def _uri(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    with rc_context({"svg.hashsalt": "sio"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
