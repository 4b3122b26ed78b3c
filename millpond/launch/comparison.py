"""What `millpond compare` shows: runs side by side, with those that differ only in seed as one."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.table import Table

from millpond.config import sources
from millpond.launch.progress import newest_line
from millpond_core.data.tree import dotted, flatten
from millpond_core.errors import ConfigError, escaped, suggest
from millpond_core.system import run_folder
from millpond_learner.reporting.curve import Curve, draw_curves

_POINTS = 400
_MOST_POINTS_READ = 10 * _POINTS
_MOST_KEYS_IN_A_LABEL = 3


@dataclass(frozen=True)
class ComparedRun:
    """What is compared of a run's folder.

    Attributes:
        config: Its settings, by dotted key.
        last_line: The last line of its metrics, by dotted key.
        points: The steps and the value of the metric, thinned out. The last is always there.
        best_evaluation: The highest mean return of its evaluations.
    """

    folder: Path
    config: dict[str, Any]
    last_line: dict[str, Any]
    points: list[tuple[int, float]]
    best_evaluation: float | None


def read_groups(folders: Sequence[Path], metric: str) -> dict[str, list[ComparedRun]]:
    """Returns the runs in groups that differ only in seed, each under a label.

    Raises:
        ConfigError: A folder holds no run, or no run has the metric.
    """
    runs = [_read_run(each, metric) for each in {f.resolve(): f for f in folders}.values()]
    if not any(run.points for run in runs):
        known = {key for run in runs for key, value in run.last_line.items() if _is_number(value)}
        raise ConfigError(f'none of these runs has the metric "{metric}"{suggest(metric, known)}')
    # A key that some configs lack is newer than they are, or belongs to another algorithm.
    shared = [key for key in runs[0].config if all(key in run.config for run in runs)]
    differing = [key for key in shared if any(r.config[key] != runs[0].config[key] for r in runs)]
    groups: dict[str, list[ComparedRun]] = {}
    for run in runs:
        groups.setdefault(json.dumps(run.config, sort_keys=True, default=str), []).append(run)
    labels = [_label(group, differing) for group in groups.values()]
    if len(differing) > _MOST_KEYS_IN_A_LABEL or len({*labels}) < len(labels):
        labels = [_label(group, ()) for group in groups.values()]
    return dict(zip(labels, groups.values(), strict=True))


def summarize(groups: dict[str, list[ComparedRun]], metric: str) -> list[dict[str, Any]]:
    """Returns what --json prints: for each group, the mean and the deviation over its runs."""
    rows = []
    for label, runs in groups.items():
        numbers = {
            key: [run.last_line.get(key) for run in runs]
            for key in ("env_steps", "wall_seconds", "steps_per_second")
        }
        numbers["last"] = [run.points[-1][1] for run in runs if run.points]
        numbers["best_evaluation"] = [run.best_evaluation for run in runs]
        row = {"label": label, "runs": [str(run.folder) for run in runs], "metric": metric}
        rows.append(row | {key: _mean_and_deviation(values) for key, values in numbers.items()})
    return rows


def as_table(rows: Sequence[dict[str, Any]]) -> Table:
    """Lays out the result of `summarize` for a person."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("runs of", overflow="fold")
    for heading in ("runs", "steps", "seconds", "steps/s", rows[0]["metric"], "best eval"):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        counts = (row[key] for key in ("env_steps", "wall_seconds", "steps_per_second"))
        table.add_row(
            escaped(row["label"]),
            str(len(row["runs"])),
            *("-" if each is None else f"{each['mean']:,.0f}" for each in counts),
            *(_shown(row[key]) for key in ("last", "best_evaluation")),
        )
    return table


def draw(groups: dict[str, list[ComparedRun]], metric: str) -> bytes:
    """Returns a PNG with each group's mean, in a band of one standard deviation.

    A group's curve covers the steps that all of its runs have.
    """
    curves = []
    for label, runs in groups.items():
        each_run = [np.array(run.points).T for run in runs if run.points]
        if not each_run:
            continue
        last = min(steps[-1] for steps, _ in each_run)
        first = min(max(steps[0] for steps, _ in each_run), last)
        grid = np.linspace(first, last, _POINTS)
        values = np.array([np.interp(grid, *run) for run in each_run])
        spread = values.std(axis=0, ddof=1) if len(values) > 1 else None
        curves.append(Curve(grid, values.mean(axis=0), spread, label))
    return draw_curves({f"{metric}, with one standard deviation over seeds": curves})


def _read_run(folder: Path, metric: str) -> ComparedRun:
    metrics, evaluations = folder / run_folder.METRICS, folder / run_folder.EVALUATIONS
    if not ((last_line := newest_line(metrics)) and (folder / run_folder.CONFIG).is_file()):
        raise ConfigError(
            f"{folder} is not the folder of a trained run: "
            f"it needs a {run_folder.CONFIG}, and a line in {run_folder.METRICS}"
        )
    config = _by_dotted_key(sources.read_saved(folder))
    for key in ("run.seed", "fingerprint"):
        config.pop(key, None)
    key = metric.removeprefix("evaluation.")
    points = _thinned(_points(metrics if key == metric else evaluations, key))
    best = max((value for _, value in _points(evaluations, "mean_return")), default=None)
    return ComparedRun(folder, config, _by_dotted_key(last_line), points, best)


def _points(path: Path, key: str) -> Iterator[tuple[int, float]]:
    """Yields the steps and the value of each line that has a number under the dotted key."""
    for line in run_folder.read_lines(path):
        value: Any = line[key] if key in line else _by_dotted_key(line).get(key)
        if _is_number(value):
            yield line["env_steps"], value


def _thinned(points: Iterable[tuple[int, float]]) -> list[tuple[int, float]]:
    """Returns a few thousand of the points at most, evenly spread, and the last one."""
    kept: list[tuple[int, float]] = []
    stride, unkept = 1, None
    for number, point in enumerate(points):
        if len(kept) > _MOST_POINTS_READ:
            kept, stride = kept[::2], 2 * stride
        unkept = point if number % stride else None
        if not unkept:
            kept.append(point)
    return [*kept, unkept] if unkept else kept


def _label(group: list[ComparedRun], keys: Sequence[str]) -> str:
    """Names a group by its values of the keys, or with no keys by its first folder."""
    by_keys = ", ".join(f"{key.rpartition('.')[2]}={group[0].config[key]}" for key in keys)
    return by_keys or str(group[0].folder) + (f" and {len(group) - 1} more" if group[1:] else "")


def _by_dotted_key(tree: dict[str, Any]) -> dict[str, Any]:
    return {dotted(path): value for path, value in flatten(tree).items()}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _mean_and_deviation(values: Sequence[Any]) -> dict[str, float | None] | None:
    if not (numbers := [value for value in values if value is not None]):
        return None
    deviation = float(np.std(numbers, ddof=1)) if len(numbers) > 1 else None
    return {"mean": float(np.mean(numbers)), "std": deviation}


def _shown(figure: dict[str, Any] | None) -> str:
    if figure is None:
        return "-"
    spread = "" if figure["std"] is None else f" ± {run_folder.show_return(figure['std'])}"
    return run_folder.show_return(figure["mean"]) + spread
