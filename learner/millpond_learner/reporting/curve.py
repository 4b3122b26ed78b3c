"""Pictures of returns against steps, for one run or for several."""

import io
import itertools
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from millpond_core.data.arrays import Array

_POINTS = 800
_WIDTH, _HEIGHT = 1600, 900
_LEFT, _TOP, _RIGHT, _BOTTOM = 150, 90, _WIDTH - 80, _HEIGHT - 110
_LEGEND_ROW = 36
_COLORS = ("#1667a8", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


class Curve(NamedTuple):
    """A line of `values` against `steps`, in a band that reaches `spread` to either side."""

    steps: Array
    values: Array
    spread: Array | None = None
    label: str = ""

    def edges(self) -> tuple[Array, Array]:
        """Returns the band's lower and upper edge."""
        spread = 0 if self.spread is None else self.spread
        return self.values - spread, self.values + spread


def draw_curve(metrics: Path) -> bytes | None:
    """Returns a PNG of the lines of a metrics.jsonl, or None if no episode has ended."""
    if not (points := _points(metrics)):
        return None
    steps, returns = np.array(points).T
    return draw_curves([Curve(steps, returns)], "Mean return of the last 100 episodes")


def draw_curves(curves: Sequence[Curve], title: str) -> bytes:
    """Returns a PNG of the curves. Those with a label are listed under the axes."""
    edges = np.concatenate([edge for curve in curves for edge in curve.edges()])
    xs = _ticks(0, max(curve.steps[-1] for curve in curves))
    ys = _ticks(edges.min(), edges.max())

    def at(x: float, y: float) -> tuple[float, float]:
        across = (x - xs[0]) / (xs[-1] - xs[0])
        up = (y - ys[0]) / (ys[-1] - ys[0])
        return _LEFT + across * (_RIGHT - _LEFT), _BOTTOM - up * (_BOTTOM - _TOP)

    legend_rows = sum(bool(curve.label) for curve in curves)
    image = Image.new("RGB", (_WIDTH, _HEIGHT + legend_rows * _LEGEND_ROW), "white")
    pen = ImageDraw.Draw(image, "RGBA")
    font = ImageFont.load_default(26)
    for x in xs:
        pen.line([at(x, ys[0]), at(x, ys[-1])], "#ddd", 2)
        pen.text((at(x, ys[0])[0], _BOTTOM + 14), f"{x:,.10g}", "#333", font, "mt")
    for y in ys:
        pen.line([at(xs[0], y), at(xs[-1], y)], "#ddd", 2)
        pen.text((_LEFT - 14, at(xs[0], y)[1]), f"{y:,.7g}", "#333", font, "rm")
    for number, (curve, color) in enumerate(zip(curves, itertools.cycle(_COLORS))):
        if curve.spread is not None:
            lower, upper = ([*map(at, curve.steps, edge)] for edge in curve.edges())
            pen.polygon(lower + upper[::-1], (*ImageColor.getrgb(color), 50))
        line = [*map(at, curve.steps, curve.values)]
        pen.line(line, color, 4, "curve")
        pen.circle(line[-1], 7, color)
        if curve.label:
            row = _HEIGHT + number * _LEGEND_ROW
            pen.line([(_LEFT, row), (_LEFT + 50, row)], color, 6)
            pen.text((_LEFT + 65, row), curve.label, "black", font, "lm")
    pen.text((_LEFT, _TOP - 30), title, "black", font, "ls")
    pen.text(((_LEFT + _RIGHT) / 2, _HEIGHT - 25), "steps", "black", font, "ms")
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


def _points(metrics: Path) -> list[tuple[int, float]]:
    """Reads steps and returns from evenly spread lines, so that a long run is drawn as quickly."""
    stride = metrics.stat().st_size // _POINTS
    points = []
    with metrics.open("rb") as file:
        while (text := file.readline()).endswith(b"\n"):
            with suppress(ValueError):  # A power cut can leave a line of zeros.
                if (line := json.loads(text))["mean_return"] is not None:
                    points.append((line["env_steps"], line["mean_return"]))
            if stride > 2 * len(text):
                file.seek(stride - 2 * len(text), io.SEEK_CUR)
                file.readline()
    return points


def _ticks(low: float, high: float) -> list[float]:
    """Returns round numbers, from one at or below `low` to one at or above `high`."""
    rough = max(high - low, abs(high) * 1e-6) / 8 if high > low else max(abs(high), 1) / 8
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [step * each for each in range(first, max(math.ceil(high / step), first + 1) + 1)]
