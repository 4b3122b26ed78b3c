"""Times one of three whole runs on a GPU, and checks that its steps stayed there.

It exits 1 if they went through the host. The goals are for an H100 with 16 cores.
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import tomlkit
import torch

from millpond.config import sources

HERE = Path(__file__).parent
TENSOR_VECTORS = HERE.parent / "tensor_vectors"
FIRST_UPDATE_SECONDS = 90
LEAST_UPDATES = 6
THROUGH_THE_GPU = "MiB of the GPU's memory"  # A process logs this as it makes a segment.
HAS_PONG = find_spec("envpool") is not None
FRAMES = "Pong" if HAS_PONG else "Catch, since EnvPool is not installed,"


def steady_rates(config: dict[str, Any], seconds: float) -> tuple[float, float]:
    """Trains for so long after the first update. Returns steps and updates a second, once warm."""
    with tempfile.TemporaryDirectory() as folder:
        path, out = Path(folder, "config.toml"), Path(folder, "run")
        path.write_text(tomlkit.dumps(config))
        plugin = (
            TENSOR_VECTORS / "points.py" if config["env"]["id"] == "Points" else HERE / "catch.py"
        )
        command = [sys.executable, "-m", "millpond", "train", str(path), "--steps=1e10"]
        command += [f"--out={out}", f"--plugin={plugin}"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
            try:
                wait_for_updates(run, out, 1)
                time.sleep(seconds)
                lines = wait_for_updates(run, out, LEAST_UPDATES)
            finally:
                run.terminate()
        for sender in ("actor-0", "replay-server"):
            log = (out / f"logs/{sender}.log").read_text()
            if THROUGH_THE_GPU not in log or "through the host" in log:
                sys.exit(f"{sender} sent its steps through the host:\n{log}")
    first, last = lines[len(lines) // 3], lines[-1]
    span = last["wall_seconds"] - first["wall_seconds"]
    steps, updates = ((last[key] - first[key]) / span for key in ("env_steps", "updates"))
    return steps, updates


def wait_for_updates(run: subprocess.Popen[bytes], out: Path, count: int) -> list[dict[str, Any]]:
    """Returns the whole lines of a run's metrics, once there are this many."""
    deadline, metrics = time.monotonic() + FIRST_UPDATE_SECONDS, out / "metrics.jsonl"
    while run.poll() is None and time.monotonic() < deadline:
        if metrics.exists() and len(lines := metrics.read_text().split("\n")[:-1]) >= count:
            return [json.loads(line) for line in lines]
        time.sleep(0.2)
    sys.exit(f"the run ended or stalled before update {count}")


def report(name: str, figure: float, goal: float) -> None:
    verdict = "meets" if figure >= goal else "misses"
    print(f"{name}: {figure:,.2f}, which {verdict} the goal of {goal:g}")


def with_frames(lanes: int) -> dict[str, Any]:
    """Returns the preset `pong` with this many lanes an actor."""
    overrides: dict[str, Any] = {"env.lanes": lanes}
    if not HAS_PONG:
        overrides |= {"env.id": "Catch", "env.backend": "gymnasium", "actor.workers": 1}
        overrides["env.kwargs"] = {}
    return dict(sources.read("pong", overrides))


def dqn(seconds: float, shrink: int) -> None:
    batch_size, steps = 256 // shrink, 64 // shrink
    table = {
        "kind": "window",
        "window": 3,
        "capacity": 100_000 // shrink,
        "min_size": 2 * batch_size,
    }
    # One step is stored for each gradient step, so the actor leaves the GPU to the learner.
    table |= {"samples_per_insert": batch_size, "tolerance": 4096 // shrink * batch_size}
    learner = {"algorithm": "dqn", "batch_size": batch_size, "gradient_steps": steps}
    learner |= {"batches_per_fetch": min(8, steps), "precision": "bfloat16"}
    config = with_frames(32 // shrink) | {
        "run": {"actors": 1},
        "policy": {"kind": "q-network", "hidden": []},
        "tables": {"windows": table},
        "learners": {"main": learner},
    }
    _, updates = steady_rates(config, seconds)
    report(f"DQN on {FRAMES} through a server, in gradient steps a second", updates * steps, 700)


def points(seconds: float, shrink: int) -> None:
    """Runs the preset `locomotion`. Neither side normalises observations."""
    lanes, length = 4096 // shrink**2, 24
    overrides = {
        "run.steps": max(20 // shrink, 3) * lanes * length,  # This is for rsl_rl.
        "env.id": "Points",
        "env.lanes": lanes,
        "env.kwargs": {"device": "cuda"},
        "policy.hidden": [each // shrink for each in (512, 256, 128)],
        "policy.normalize_obs": False,
        "learners.main.batch_size": lanes * length,
        "learners.main.minibatch_size": lanes * length // 4,
        "learners.main.precision": "bfloat16",
    }
    config = dict(sources.read("locomotion", overrides))
    ours, _ = steady_rates(config, seconds)
    print(f"PPO on Points at max_lag = 0, in bfloat16: {ours:,.0f} steps a second")
    if not find_spec("rsl_rl"):
        print("rsl_rl is not installed, so there is nothing to compare that with")
        return
    sys.path.append(str(TENSOR_VECTORS))
    import with_rsl_rl
    from points import Points

    torch.set_float32_matmul_precision("high")  # rsl_rl was faster so than in bfloat16.
    with contextlib.redirect_stdout(io.StringIO()):
        groups = {"actor": ["policy"], "critic": ["policy"]}
        runner = with_rsl_rl.make_runner(Points(lanes, "cuda"), config, groups, device="cuda")
        theirs = with_rsl_rl.train(runner, config)
    report(f"As a multiple of rsl_rl's {theirs:,.0f} in TF32", ours / theirs, 4)


def pong(seconds: float, shrink: int) -> None:
    config = with_frames(64 // shrink)
    learner = config["learners"]["main"]
    learner |= {key: learner[key] // shrink for key in ("batch_size", "minibatch_size")}
    ours, _ = steady_rates(config, seconds)
    alone = simulators_rate(config, seconds / 3)
    report(f"pong's {ours:,.0f} steps a second, as a share of {FRAMES} alone", ours / alone, 0.6)


def simulators_rate(config: dict[str, Any], seconds: float) -> float:
    """Returns the steps a second of all the run's lanes as one vector, with every core."""
    lanes = config["run"]["actors"] * config["env"]["lanes"]
    if HAS_PONG:
        import envpool

        vector = envpool.make_gymnasium(config["env"]["id"], num_envs=lanes)
    else:
        from catch import Catch

        vector = gymnasium.vector.SyncVectorEnv([Catch] * lanes)
    vector.reset()
    random, steps, started = np.random.default_rng(0), 0, time.monotonic()
    while (elapsed := time.monotonic() - started) < seconds:
        vector.step(random.integers(3, size=lanes))
        steps += lanes
    vector.close()
    return steps / elapsed


def main() -> None:
    runs = {"dqn": dqn, "points": points, "pong": pong}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=runs)
    parser.add_argument("--seconds", type=float, default=12)
    parser.add_argument("--shrink", type=int, default=1, help="divides the sizes, for a trial")
    arguments = parser.parse_args()
    runs[arguments.run](arguments.seconds, arguments.shrink)


if __name__ == "__main__":
    main()
