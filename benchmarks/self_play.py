"""Trains on PettingZoo's games, and times an actor beside a pool. Exits 1 on a miss."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import millpond
from millpond.launch.evaluation import evaluate
from millpond_core.system.plugins import load_plugins

EXAMPLES = Path(__file__).parent.parent / "examples"
PLUGINS = [EXAMPLES / "board_games.py", EXAMPLES / "tag.py"]
GAMES = 1000
NO_POOL = {"self_play.past": 0}


def train(config: Any, out: Path, **options: Any) -> dict[str, Any]:
    run = millpond.train(config, out=out, plugins=PLUGINS, progress=False, **options)
    print(f"  {run['env_steps']:,} steps in {run['wall_seconds']:.0f} s", flush=True)
    return run


def shares(run: Path, against: str) -> dict[str, float]:
    result = evaluate(run, GAMES, seed=0, deterministic=True, against=against)
    print("  against {}: {wins} wins, {draws} draws, {losses} losses".format(against, **result))
    return {key: result[key] / GAMES for key in ("wins", "losses")}


def tic_tac_toe(out: Path, seed: int) -> bool:
    train("self-play", out, env="TicTacToe", steps=500_000, seed=seed)
    losses = [shares(out, against)["losses"] for against in ("random", "win-or-block")]
    return losses[0] < 0.02 and losses[1] < 0.05


def connect_four(out: Path, seed: int, **overrides: Any) -> bool:
    train(EXAMPLES / "connect_four.toml", out, seed=seed, overrides=overrides)
    wins = [shares(out, against)["wins"] for against in ("random", "win-or-block")]
    return wins[0] >= 0.95 and wins[1] >= 0.6


def connect_four_with_no_pool(out: Path, seed: int) -> bool:
    connect_four(out, seed, **NO_POOL)
    return True  # It is there to compare with.


def tag(out: Path, seed: int) -> bool:
    """Each side's first and last policy play the other side's last."""
    keys = {"self_play.past": 0, "self_play.every_steps": 10**9}  # A pool keeps the first policy.
    train(EXAMPLES / "tag.toml", out, seed=seed, overrides=keys)
    gains = []
    for side, folder in (("predators", out), ("prey", out / "prey")):
        first, last = (
            evaluate(each, 200, seed=0, deterministic=True)
            for each in (min(folder.glob("pool/*")), folder)
        )
        errors = [each["std_return"] / 200**0.5 for each in (first, last)]
        print(
            f"  {side}: first {first['mean_return']:.1f} ± {errors[0]:.1f}, "
            f"last {last['mean_return']:.1f} ± {errors[1]:.1f}"
        )
        gains.append((last["mean_return"] - first["mean_return"]) / sum(errors))
    return bool(min(gains) > 2)


def rate(out: Path, seed: int) -> bool:
    """The learner takes one small step a batch, so the actor sets the pace."""
    light = {"learners.main.epochs": 1, "learners.main.minibatch_size": 4096}
    light |= {"learners.main.compile": False, "actor.compile": False}
    light |= {"self_play.every_steps": 4096}
    rates = []
    for name, keys in (("alone", NO_POOL), ("pool", {})):
        lines: list[dict[str, Any]] = []
        options = {"env": "ConnectFour", "steps": 200_000, "seed": seed, "callback": lines.append}
        train("self-play", out / name, overrides=light | keys, **options)
        full, last = lines[16], lines[-1]  # The pool has its 16 members from then on.
        steps, seconds = (last[key] - full[key] for key in ("env_steps", "wall_seconds"))
        rates.append(steps / seconds)
    print(f"  {rates[0]:,.0f} steps/s with one policy, and {rates[1]:,.0f} with the pool")
    return bool(rates[1] >= rates[0] / 2)


RUNS: dict[str, Callable[[Path, int], bool]] = {
    each.__name__: each
    for each in (tic_tac_toe, connect_four, connect_four_with_no_pool, tag, rate)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(RUNS)}; default: all")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    load_plugins(PLUGINS)
    missed = []
    for name in arguments.names or RUNS:
        print(f"{name}, seed {arguments.seed}:", flush=True)
        with tempfile.TemporaryDirectory() as out:
            missed += [] if RUNS[name](Path(out), arguments.seed) else [name]
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
