"""Preset `ant-world-model` on held-out episodes, with and without its event and archive shares.

Each run trains a second model, `plain`, on a second table that has the same steps and no scorer.
An error is the mean squared error of the state 8 steps on, each entry over its held-out variance.
Exits 1 unless the preset's model has under half the error of predicting no change.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import millpond
from millpond.config import sources
from millpond.config.config import Config
from millpond_actor.environments import open_vector
from millpond_actor.recording.rollout import Rollout
from millpond_actor.stepping.driver import Driver
from millpond_core.tensors.selector import select
from millpond_replay.tables.scorers.base import make_scorer

HELD_OUT_SEED, HELD_OUT_STEPS = 2**30 + 7, 2000  # for each lane; no actor has such a seed
MODELS = ("world", "plain")


def with_a_plain_model() -> dict[str, Any]:
    config = sources.read("ant-world-model")
    config["tables"]["plain"] = config["tables"]["windows"] | {"scorer": "none"}
    config["learners"]["plain"] = config["learners"]["world"] | {"table": "plain"}
    return config


def held_out(folder: Path) -> tuple[millpond.Batch, torch.Tensor]:
    """Every window of new episodes of the trained policy, and which of them are rare."""
    config = Config.parse(sources.read(folder / "config.toml"))
    with open_vector(config.env) as vector:
        driver = Driver(vector, millpond.load_policy(folder), torch.device("cpu"), HELD_OUT_SEED)
        columns, _ = Rollout(driver).collect(HELD_OUT_STEPS)
    settings = config.tables["windows"].model_dump(include={"window", "scorer"})
    table = millpond.WindowTable(
        "held-out", HELD_OUT_STEPS * config.env.lanes, **settings, device="cpu"
    )
    table.write(columns)
    windows = table.top_priorities(len(table))
    return windows, make_scorer(settings["scorer"]).score(windows)[1]["rare"]


def measure(seed: int) -> bool:
    with tempfile.TemporaryDirectory() as out:
        folder = Path(out)
        run = millpond.train(with_a_plain_model(), seed=seed, out=out, progress=False)
        windows, rare = held_out(folder)
        models: dict[str, Any] = {name: millpond.load_policy(folder / name) for name in MODELS}
        updates = [
            json.loads((folder / name / "summary.json").read_text())["updates"] for name in MODELS
        ]
        table = json.loads((folder / "replay-server.json").read_text())["tables"]["windows"]
    marked = table["marked_windows"]["rare"] / table["inserted_steps"]
    state = models["world"].settings.state
    start, end = select(windows, state)[:, 0], select(windows, f"next_{state}")[:, -1]
    with torch.no_grad():
        guesses = {
            n: model.rollout(start, windows["action"])[0][:, -1] for n, model in models.items()
        }
    full = windows.info.mask.all(1)
    errors = {
        name: ((guess - end).square() / end[full].var(0)).mean(1)
        for name, guess in (guesses | {"no change": start}).items()
    }
    print(
        f"seed {seed}: return {run['mean_return']:.0f} after {run['wall_seconds']:.0f} s; "
        f"{updates} updates; {rare.float().mean():.1%} of {len(rare):,} held-out windows are rare, "
        f"and {marked:.1%} of those trained on"
    )
    for label, chosen in (("all", full), ("rare", full & rare)):
        figures = ", ".join(f"{name} {each[chosen].mean():.3f}" for name, each in errors.items())
        print(f"  {label} ({int(chosen.sum()):,} full windows): {figures}", flush=True)
    return bool(errors["world"][full].mean() < errors["no change"][full].mean() / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[1, 2, 3])
    missed = [seed for seed in parser.parse_args().seeds if not measure(seed)]
    sys.exit(f"missed with seeds {missed}" if missed else 0)


if __name__ == "__main__":
    main()
