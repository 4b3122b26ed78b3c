"""Ratios to the peers, as a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure


class Bar(NamedTuple):
    label: str
    ratio: float


def draw(bars: Sequence[Bar], path: Path) -> None:
    figure = Figure((8, 1 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    labels, ratios = zip(*bars, strict=True)
    axes.barh(labels, [ratio - 1 for ratio in ratios], 0.6, left=1, color="#1667a8")
    for row, ratio in enumerate(ratios):
        axes.text(max(ratio, 1) * 1.1, row, f"{ratio:.3g}", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.3, 3 * max(ratios)), xlabel="times the peer's speed")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
