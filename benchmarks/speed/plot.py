"""The plot in docs/speed.md."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter


def plot_accuracy(curves: dict[str, list[tuple[float, float]]], goal: float, path: Path) -> None:
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.axhline(goal, color="0.6", linestyle="--", linewidth=1)
    for name, curve in curves.items():
        (line,) = axes.plot(*zip(*curve, strict=True), marker="o", markersize=4)
        placed = {"xytext": (0, 7), "textcoords": "offset points", "ha": "center"}
        axes.annotate(name, curve[-1], color=line.get_color(), **placed)
    axes.set(xlabel="Seconds from the command's start", ylabel="Held-out accuracy")
    axes.margins(0.1)
    axes.set(xlim=0, ylim=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
