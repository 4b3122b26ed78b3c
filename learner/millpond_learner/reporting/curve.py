"""Pictures of returns and other metrics against steps, for one run or for several."""

import io
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.system.run_folder import EVALUATIONS, METRICS, read_lines

_POINTS = 800
_MOST_ENTRIES = 8
_RETURN = "Mean return"
_COLORS = ("#1667a8", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
# Labels are users' text, in which a dollar sign is no formula.
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "axes.grid": True, "grid.alpha": 0.4}


class Curve(NamedTuple):
    """A line of `values` against `steps`, in a band that reaches `spread` to either side."""

    steps: Array
    values: Array
    spread: Array | None = None
    label: str = ""


def draw_run(folder: Path) -> bytes | None:
    """Returns a PNG of a run's returns and logged entries, or None if there are none yet."""
    panels = curves_of_run(folder)
    return draw_curves(panels) if panels else None


def curves_of_run(folder: Path) -> dict[str, list[Curve]]:
    """Returns each panel's curves by its title. The return comes first, and then `info`."""
    panels: dict[str, list[Curve]] = {}
    lines = {
        "training": _spread_lines(folder / METRICS),
        "evaluation": read_lines(folder / EVALUATIONS),
    }
    for source, each in lines.items():
        for title, points in _points(each).items():
            steps, values = np.array(points).T
            is_training_return = (source, title) == ("training", _RETURN)
            label = "training, over the last 100 episodes" if is_training_return else source
            panels.setdefault(title, []).append(Curve(steps, values, label=label))
    titles = sorted(panels, key=lambda title: title != _RETURN)[: 1 + _MOST_ENTRIES]
    return {title: panels[title] for title in titles}


def draw_curves(panels: Mapping[str, Sequence[Curve]]) -> bytes:
    """Returns a PNG with the curves of each title on axes of their own."""
    import matplotlib  # The import is slow, so it waits until there is something to draw.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    file = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure((9, 2.5 + 2.5 * len(panels)), dpi=130, layout="constrained")
        rows = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        for axes, (title, curves) in zip(rows, panels.items(), strict=True):
            lines = []
            for number, (steps, values, spread, _) in enumerate(curves):
                color = _COLORS[number % len(_COLORS)]
                lines += axes.plot(steps, values, "o-" if len(steps) < 50 else "-", color=color)
                if spread is not None:
                    axes.fill_between(steps, values - spread, values + spread, fc=color, alpha=0.2)
            axes.set_title(title, loc="left")
            axes.legend(lines, [each.label for each in curves])
        rows[-1].set(xlabel="steps", xlim=(0, None))
        rows[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
        figure.savefig(file, format="png", pil_kwargs={"compress_level": 1})
    return file.getvalue()


def _points(lines: Iterable[dict[str, Any]]) -> dict[str, list[tuple[int, float]]]:
    points: dict[str, list[tuple[int, float]]] = {}
    for line in lines:
        for title, value in {**line.get("info", {}), _RETURN: line["mean_return"]}.items():
            if value is not None:
                points.setdefault(title, []).append((line["env_steps"], value))
    return points


def _spread_lines(metrics: Path) -> Iterator[dict[str, Any]]:
    """Yields evenly spread lines, so that a long run is drawn as quickly as a short one."""
    stride = metrics.stat().st_size // _POINTS
    with metrics.open("rb") as file:
        while (text := file.readline()).endswith(b"\n"):
            with suppress(ValueError):  # A power cut can leave a line of zeros.
                yield json.loads(text)
            if stride > 2 * len(text):
                file.seek(stride - 2 * len(text), io.SEEK_CUR)
                file.readline()
