"""Ratios to the peers, as a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure


class Bar(NamedTuple):
    label: str
    ratio: float
    target: float


def draw(bars: Sequence[Bar], path: Path) -> None:
    figure = Figure((8, 1 + 0.5 * len(bars)), layout="constrained")
    axes, (labels, ratios, targets) = figure.subplots(), zip(*bars, strict=True)
    axes.barh(labels, [ratio - 1 for ratio in ratios], 0.6, left=1, color="#1667a8")
    axes.scatter(
        targets, labels, 300, "#d9730d", marker="|", linewidths=2, label="target", zorder=3
    )
    for row, (_, ratio, target) in enumerate(bars):
        axes.text(max(ratio, target, 1) * 1.1, row, f"{ratio:.3g}", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.1, 3 * max(*ratios, *targets)), xlabel="times the peer's speed")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)
