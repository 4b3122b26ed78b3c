"""Steps trained a second on 1,024 lanes of a cheap tensor vector, by Millpond and by rsl_rl."""

import argparse
import contextlib
import io
import itertools
import statistics
import tempfile
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import points
import torch
import with_rsl_rl

import millpond

LANES = 1024
CHUNK_LENGTH = 24
SETTINGS = Path(__file__).parents[2] / "examples/mjlab_cartpole.toml"


def make_config(hidden: list[int], updates: int) -> dict[str, Any]:
    config = tomllib.loads(SETTINGS.read_text())
    batch_size = LANES * CHUNK_LENGTH
    config["run"]["steps"] = updates * batch_size
    config["env"] = {"id": "Points", "lanes": LANES}
    config["actor"]["chunk_length"] = CHUNK_LENGTH
    config["policy"] = {"hidden": hidden, "activation": "elu"}
    config["learners"]["main"] |= {"batch_size": batch_size, "minibatch_size": batch_size // 4}
    return config


def with_millpond(config: dict[str, Any], precision: str, max_lag: int, threads: int) -> float:
    """Both sides are compiled, as they would be in a run of the usual length."""
    overrides: dict[str, Any] = {"tables.paths.max_lag": max_lag, "learners.main.device": "cpu"}
    overrides["learners.main.threads"] = threads
    for section in ("actor", "learners.main"):
        overrides |= {f"{section}.compile": True, f"{section}.precision": precision}
    with tempfile.TemporaryDirectory() as out:
        summary = millpond.train(config, overrides=overrides, out=out, progress=False)
    return float(summary["steps_per_second"])


def with_the_peer(config: dict[str, Any], threads: int, in_bfloat16: bool = False) -> float:
    torch.set_num_threads(threads)
    groups = {"actor": ["policy"], "critic": ["policy"]}
    with contextlib.redirect_stdout(io.StringIO()):
        runner = with_rsl_rl.make_runner(points.Points(LANES), config, groups)
        runner.alg.use_mixed_precision = in_bfloat16
        return with_rsl_rl.train(runner, config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, nargs="+", default=[64, 64])
    parser.add_argument("--updates", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    config = make_config(arguments.hidden, arguments.updates)
    cores = torch.get_num_threads()
    ways: dict[str, Callable[[], float]] = {
        "rsl_rl, 1 thread": lambda: with_the_peer(config, 1),
        "rsl_rl, all threads": lambda: with_the_peer(config, cores),
        "rsl_rl in bfloat16, all threads": lambda: with_the_peer(config, cores, in_bfloat16=True),
    }
    for precision, max_lag in itertools.product(("float32", "bfloat16"), (0, 1)):
        # At a lag of 0 the actor rests while the learner trains, which can then have every core.
        threads = cores if max_lag == 0 else max(cores - 1, 1)
        name = f"Millpond in {precision}, max_lag {max_lag}"
        ways[name] = partial(with_millpond, config, precision, max_lag, threads)
    rounds = [{name: way() for name, way in ways.items()} for _ in range(arguments.rounds)]
    # A shared machine's speed drifts, so each ratio is taken within one round.
    peers = [max(rate for name, rate in each.items() if "rsl_rl," in name) for each in rounds]
    for name in ways:
        rates = [each[name] for each in rounds]
        ratios = sorted(rate / peer for rate, peer in zip(rates, peers, strict=True))
        print(
            f"{name}: {statistics.median(rates):,.0f} steps/s, {statistics.median(ratios):.2f} "
            f"times rsl_rl's best in float32 ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


if __name__ == "__main__":
    main()
