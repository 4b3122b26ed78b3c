"""What `millpond compare` shows: runs side by side, with those that differ only in seed as one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.table import Table

from millpond.config import sources
from millpond_core.data.tree import dotted, flatten
from millpond_core.errors import ConfigError, escaped, suggest
from millpond_core.system import run_folder
from millpond_learner.reporting.curve import Curve, draw_curves

_POINTS = 400
_MOST_KEYS_IN_A_LABEL = 3


@dataclass(frozen=True)
class Run:
    """A run's folder. Its `config` is by dotted key, and its `lines` are flattened likewise."""

    folder: Path
    config: dict[str, Any]
    lines: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]

    def points(self, metric: str) -> list[tuple[int, float]]:
        """Returns the steps and the value of each line that has the metric."""
        lines = self.lines
        if metric.startswith("evaluation."):
            lines, metric = self.evaluations, metric.removeprefix("evaluation.")
        return [(line["env_steps"], line[metric]) for line in lines if _is_number(line.get(metric))]


def read_groups(folders: Sequence[Path], metric: str) -> dict[str, list[Run]]:
    """Returns the runs in groups that differ only in seed, each under a label.

    Raises:
        ConfigError: A folder holds no run, or no run has the metric.
    """
    runs = [_read_run(folder) for folder in {each.resolve(): each for each in folders}.values()]
    if not any(run.points(metric) for run in runs):
        known = {key for run in runs for key, value in run.lines[-1].items() if _is_number(value)}
        raise ConfigError(f'none of these runs has the metric "{metric}"{suggest(metric, known)}')
    # A key that some configs lack is newer than they are, or belongs to another algorithm.
    shared = [key for key in runs[0].config if all(key in run.config for run in runs)]
    differing = [key for key in shared if any(r.config[key] != runs[0].config[key] for r in runs)]
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(json.dumps(run.config, sort_keys=True, default=str), []).append(run)
    labels = [_label(group, differing) for group in groups.values()]
    if len(differing) > _MOST_KEYS_IN_A_LABEL or len({*labels}) < len(labels):
        labels = [_label(group, ()) for group in groups.values()]
    return dict(zip(labels, groups.values(), strict=True))


def summarize(groups: dict[str, list[Run]], metric: str) -> list[dict[str, Any]]:
    """Returns what --json prints: for each group, the mean and the deviation over its runs."""
    rows = []
    for label, runs in groups.items():
        numbers = {
            key: [run.lines[-1].get(key) for run in runs]
            for key in ("env_steps", "wall_seconds", "steps_per_second")
        }
        numbers["last"] = [points[-1][1] for run in runs if (points := run.points(metric))]
        numbers["best_evaluation"] = [
            max((line["mean_return"] for line in run.evaluations), default=None) for run in runs
        ]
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


def draw(groups: dict[str, list[Run]], metric: str) -> bytes:
    """Returns a PNG with each group's mean, in a band of one standard deviation.

    A group's curve covers the steps that all of its runs have.
    """
    curves = []
    for label, runs in groups.items():
        each_run = [np.array(points).T for run in runs if (points := run.points(metric))]
        if not each_run:
            continue
        last = min(steps[-1] for steps, _ in each_run)
        first = min(max(steps[0] for steps, _ in each_run), last)
        grid = np.linspace(first, last, _POINTS)
        values = np.array([np.interp(grid, *run) for run in each_run])
        spread = values.std(axis=0, ddof=1) if len(values) > 1 else None
        curves.append(Curve(grid, values.mean(axis=0), spread, label))
    return draw_curves(curves, f"{metric}, with one standard deviation over seeds")


def _read_run(folder: Path) -> Run:
    lines = run_folder.read_lines(folder / run_folder.METRICS)
    if not (lines and (folder / run_folder.CONFIG).is_file()):
        raise ConfigError(
            f"{folder} is not the folder of a trained run: "
            f"it needs a {run_folder.CONFIG}, and a line in {run_folder.METRICS}"
        )
    config = _by_dotted_key(sources.read_saved(folder))
    for key in ("run.seed", "fingerprint"):
        config.pop(key, None)
    evaluations = run_folder.read_lines(folder / run_folder.EVALUATIONS)
    return Run(folder, config, [*map(_by_dotted_key, lines)], [*map(_by_dotted_key, evaluations)])


def _label(group: list[Run], keys: Sequence[str]) -> str:
    """Names a group by its values of the keys, or with no keys by its first folder."""
    by_keys = ", ".join(f"{key.rpartition('.')[2]}={group[0].config[key]}" for key in keys)
    return by_keys or str(group[0].folder) + (f" and {len(group) - 1} more" if group[1:] else "")


def _by_dotted_key(tree: dict[str, Any]) -> dict[str, Any]:
    return {dotted(path): value for path, value in flatten(tree).items()}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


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
