"""The files of a run's folder."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from millpond_core.errors import ConfigError, escaped
from millpond_core.system.shard import Shard

_MOST_MEANS_SHOWN = 3

WINS = "wins_against_pool"
LOSSES = "losses_against_pool"
"""In self-play, `info` has these shares of the games against earlier policies."""

BEST_POLICY = "best.safetensors"
CHANGES = "changes.log"
CHECKPOINT = "checkpoint.safetensors"
CONFIG = "config.toml"
CURVE = "learning-curve.png"
ENVIRONMENT = "environment.json"
EVALUATIONS = "evaluations.jsonl"
LATEST = "latest.json"
LEDGER = "replay-ledger.json"
METRICS = "metrics.jsonl"
OPPONENTS = "opponents"
PLUGINS = "plugins.json"
POLICY = "policy.safetensors"
POOL = "pool"
PREVIOUS_CHECKPOINT = "checkpoint.previous.safetensors"
SNAPSHOTS = "snapshots"
SUMMARY = "summary.json"
TENSORBOARD = "tensorboard"
TRACKING = "tracking.json"
VIDEOS = "videos"
SERVER_STATUS = "replay-server.json"

FORMAT_VERSION = 1
"""The version of the JSON files. The other files have versions of their own."""


def folder_of_shard(folder: Path, shard: Shard) -> Path:
    """Returns where a server keeps its files. Shards may be given one folder to share."""
    return folder if shard.total == 1 else folder / f"shard-{shard.number}"


def has_checkpoint(folder: Path) -> bool:
    """Says whether the folder holds a run that can be resumed."""
    return any((folder / name).exists() for name in (CHECKPOINT, PREVIOUS_CHECKPOINT))


def policy_file(source: str | Path) -> Path:
    """Returns the file of a policy that is given as a file, or as a run's folder.

    Raises:
        ConfigError: There is none.
    """
    path = Path(source)
    if path.is_dir() and not (path / POLICY).is_file():
        raise ConfigError(f"{path} is not the folder of a trained run: it has no {POLICY}")
    if not path.exists():
        raise ConfigError(f"{path} is not the folder of a trained run, or a policy's file")
    return path / POLICY if path.is_dir() else path


def folder_of(saved: Path) -> Path:
    """Returns a run's folder, given that, or a policy's file in it or in its pool."""
    if saved.is_dir():
        return saved
    is_of_a_pool = saved.parent.name == POOL and not (saved.parent / CONFIG).exists()
    return saved.parent.parent if is_of_a_pool else saved.parent


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the lines of a .jsonl file that are whole, or none if there is no such file."""
    with suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        for text in file:
            with suppress(ValueError):  # A power cut can leave half a line, or a line of zeros.
                yield json.loads(text)


def show_return(value: float) -> str:
    """Writes a return with one decimal, or with as many as it takes to show three digits."""
    if not 0 < abs(value) < 10:
        return f"{value:.1f}"
    if abs(value) < 1e-4:
        return f"{value:.2e}"
    return f"{value:.{2 - math.floor(math.log10(abs(value)))}f}"


def describe(line: Mapping[str, Any]) -> str:
    """Puts a line of metrics.jsonl into a few words for a person."""
    rate = "-" if line["steps_per_second"] is None else f"{line['steps_per_second']:,.0f}"
    mean_return = "-" if line["mean_return"] is None else show_return(line["mean_return"])
    return (
        f"steps {line['env_steps']:,}  steps/s {rate}  return {mean_return}  "
        f"fill {line['fill_ratio']:.0%}  lag {line['policy_lag']:.1f}"
    )


def describe_info(line: Mapping[str, Any]) -> str:
    """Gives the first few means of `env.log_info` in a line of metrics.jsonl."""
    means = [each for each in line.get("info", {}).items() if each[0] not in (WINS, LOSSES)]
    means = means[:_MOST_MEANS_SHOWN]
    return ", ".join(f"{escaped(name)} {mean:.3g}" for name, mean in means)


def describe_results(name: str, results: Mapping[str, Any]) -> str:
    """Gives one policy's part of the `by_policy` of a status or of a line of metrics.jsonl."""
    mean = "-" if results["mean_return"] is None else show_return(results["mean_return"])
    return ", ".join([f"{escaped(name)}: return {mean}", *_against_the_pool(results)])


def _against_the_pool(results: Mapping[str, Any]) -> list[str]:
    info = results.get("info", {})
    return [f"beats pool {info[WINS]:.0%}"] if WINS in info else []


def describe_more(line: Mapping[str, Any]) -> str:
    """Goes on from `describe`, with the episodes' length, the evaluation and the bottleneck."""
    length = "-" if line.get("mean_length") is None else f"{line['mean_length']:,.0f}"
    words = [f"length {length}"]
    if evaluation := line.get("evaluation"):
        tally = " ({wins} won, {losses} lost)".format(**evaluation) if "wins" in evaluation else ""
        words.append(f"evaluation {show_return(evaluation['mean_return'])}{tally}")
    if by_policy := line.get("by_policy"):
        words += [describe_results(name, results) for name, results in by_policy.items()]
    else:
        words += _against_the_pool(line)
    words += [f"bottleneck {line.get('bottleneck') or '-'}", describe_info(line)]
    return "  ".join(words).rstrip()
