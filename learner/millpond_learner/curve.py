"""A picture of a run's return against its steps."""

import io
import json
import math
from contextlib import suppress
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

_WIDTH, _HEIGHT, _POINTS = 1600, 900, 800
_LEFT, _TOP, _RIGHT, _BOTTOM = 150, 90, _WIDTH - 80, _HEIGHT - 110


def draw_curve(metrics: Path) -> bytes | None:
    """A PNG, or None if no episode has ended."""
    if not (points := _points(metrics)):
        return None
    xs, ys = _ticks(0, points[-1][0]), _ticks(min(y for _, y in points), max(y for _, y in points))

    def at(x: float, y: float) -> tuple[float, float]:
        across, up = (x - xs[0]) / (xs[-1] - xs[0]), (y - ys[0]) / (ys[-1] - ys[0])
        return _LEFT + across * (_RIGHT - _LEFT), _BOTTOM - up * (_BOTTOM - _TOP)

    image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(26)
    for x in xs:
        pen.line([at(x, ys[0]), at(x, ys[-1])], "#ddd", 2)
        pen.text((at(x, ys[0])[0], _BOTTOM + 14), f"{x:,.10g}", "#333", font, "mt")
    for y in ys:
        pen.line([at(xs[0], y), at(xs[-1], y)], "#ddd", 2)
        pen.text((_LEFT - 14, at(xs[0], y)[1]), f"{y:,.7g}", "#333", font, "rm")
    pen.line([at(*point) for point in points], "#1667a8", 4, "curve")
    pen.circle(at(*points[-1]), 7, "#1667a8")
    pen.text((_LEFT, _TOP - 30), "Mean return of the last 100 episodes", "black", font, "ls")
    pen.text(((_LEFT + _RIGHT) / 2, _HEIGHT - 25), "steps", "black", font, "ms")
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _points(metrics: Path) -> list[tuple[int, float]]:
    """From lines spread evenly through the file, so that a run of days is drawn as quickly."""
    stride, points = metrics.stat().st_size // _POINTS, []
    with metrics.open("rb") as file:
        while (text := file.readline()).endswith(b"\n"):
            with suppress(ValueError):  # a power cut can leave a line of zeros
                if (line := json.loads(text))["mean_return"] is not None:
                    points.append((line["env_steps"], line["mean_return"]))
            if stride > 2 * len(text):
                file.seek(stride - 2 * len(text), io.SEEK_CUR)
                file.readline()
    return points


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers, from one at or below `low` to one at or above `high`."""
    rough = max(high - low, abs(high) * 1e-6) / 8 if high > low else max(abs(high), 1) / 8
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [step * each for each in range(first, max(math.ceil(high / step), first + 1) + 1)]
