"""Figures as SVG data URIs. No user's text is drawn, and an image cannot run anything."""

import base64
import io
from collections.abc import Mapping, Sequence

from matplotlib import rc_context
from matplotlib.figure import Figure

from sio.storage.figures import Estimate

_COLOURS = ("#2563eb", "#94a3b8")


def positions_plot(accuracies: Sequence[Estimate]) -> str:
    """Accuracy with its interval, by the position of the right item."""
    points = [(n, own.value, own.low, own.high) for n, own in enumerate(accuracies, 1) if own.n]
    places, values, lows, highs = zip(*points, strict=True)
    figure = Figure(figsize=(4.6, 2.6), layout="constrained")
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
