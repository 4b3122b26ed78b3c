"""Trains the presets on several seeds and checks what the docs say of them. Exits 1 on a miss."""

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import millpond
from millpond.launch.evaluation import evaluate


@dataclass(frozen=True)
class Goal:
    """Every seed must reach `target` within the preset's steps."""

    preset: str
    target: float
    seeds: int
    overrides: dict[str, Any] = field(default_factory=dict)
    at_the_end: bool = False  # instead: train to the end, and judge the mean over seeds
    evaluated: bool = False  # instead: train to the end, and judge 100 episodes of each policy
    least_lag: float = 0.0  # the mean over a run's batches must be this or more
    judged: bool = True  # if not, it is there to compare with
    ceiling: bool = False  # instead: no mean return in the run, or no evaluation, may reach it
    library: Path | None = None
    plugins: tuple[Path, ...] = ()
    episodes: int = 100  # of an evaluation
    may_miss: int = 0  # how many of the seeds
    mean: bool = False  # judge the mean of the seeds' evaluations
    stop_at: float | None = None  # stop once an evaluation in training has this, and judge the best


HERE = Path(__file__).parent
EXAMPLES = HERE.parent / "examples"
GALLERY = EXAMPLES / "gallery"
GAME, LIBRARY = str(GALLERY / "gallery.toml"), GALLERY / "gallery.so"
NO_MEMORY = {"policy.core": "none"}
# These keep the preset's 5-step returns, and about as many steps trained on for each one stored.
DQN_WITH_NO_MEMORY = NO_MEMORY | {
    "tables.windows.stride": 1,
    "tables.windows.window": 5,
    "tables.windows.tolerance": 4096,
    "learners.main.batch_size": 256,
    "learners.main.burn_in": 0,
    "learners.main.n_steps": "none",
}
BLACKJACK = {"env.id": "Blackjack-v1", "run.steps": 300_000}
MINIGRID = {
    "env.id": "MiniGrid-Empty-5x5-v0",
    "env.backend": "envpool",
    "env.drop_obs": ["mission"],
}
SPREAD = {"env.id": "Spread", "run.steps": 300_000, "tables.paths.gamma": 0.9}
BREAKOUT = {"env.id": "Breakout", "policy.encoder": "cnn"}
CHEETAH = {"env.id": "HalfCheetah-v4", "env.backend": "envpool", "run.steps": 50_000}
HOPPER = {"env.id": "Hopper-v4", "env.backend": "envpool"}
WALKER = {"env.id": "Walker2d-v4", "env.backend": "envpool", "run.steps": 50_000}
LANDER = {"env.id": "LunarLanderContinuous-v3", "evaluation.every_steps": 5000}
GOALS = {
    "cartpole": Goal("cartpole", 475, 5),
    "cartpole-4-actors": Goal("cartpole", 475, 5, {"run.actors": 4}),
    "reinforce": Goal("cartpole-reinforce", 400, 3),
    "reinforce-no-baseline": Goal("cartpole-reinforce", 400, 3, {"policy.critic": False}),
    "impala": Goal("cartpole-impala", 475, 10, least_lag=8),
    "impala-uncorrected": Goal(
        "cartpole-impala", 475, 10, {"learners.main.correction": False}, judged=False
    ),
    "pendulum": Goal("pendulum", -200, 5),
    "pendulum-to-the-end": Goal("pendulum", -200, 5, at_the_end=True),
    "dqn": Goal("cartpole-dqn", 475, 10, evaluated=True),
    "sac": Goal("pendulum-sac", -200, 5, evaluated=True),
    "memory": Goal("cartpole-memory", 450, 3),
    "memory-gru": Goal("cartpole-memory", 450, 3, {"policy.core": "gru"}),
    "no-memory": Goal("cartpole-memory", 100, 3, NO_MEMORY, ceiling=True),
    "memory-dqn": Goal("cartpole-memory-dqn", 400, 3, evaluated=True),
    "no-memory-dqn": Goal(
        "cartpole-memory-dqn", 100, 3, DQN_WITH_NO_MEMORY, ceiling=True, evaluated=True
    ),
    "gallery": Goal(GAME, 450, 3, evaluated=True, library=LIBRARY),
    "gallery-no-memory": Goal(
        GAME, 450, 1, NO_MEMORY, evaluated=True, judged=False, library=LIBRARY
    ),
    "snake": Goal("snake", 10, 1, at_the_end=True),
    "hopper": Goal("hopper", 2100, 5, at_the_end=True),
    "ppo-lunar-lander": Goal("ppo", 200, 3, {"env.id": "LunarLander-v3"}),
    "ppo-blackjack": Goal("ppo", -0.08, 1, BLACKJACK, evaluated=True, episodes=20_000),
    "ppo-minigrid": Goal("ppo", 0.9, 3, MINIGRID),
    "ppo-spread": Goal("ppo", -22, 1, SPREAD, evaluated=True, plugins=(EXAMPLES / "spread.py",)),
    "ppo-breakout": Goal("ppo", 5, 1, BREAKOUT, plugins=(HERE / "minatar_breakout.py",)),
    "dqn-acrobot": Goal("dqn", -100, 2, {"env.id": "Acrobot-v1"}),
    "dqn-lunar-lander": Goal(
        "dqn", 200, 5, {"env.id": "LunarLander-v3"}, evaluated=True, may_miss=1
    ),
    "sac-cheetah": Goal("sac", 5500, 3, CHEETAH, evaluated=True, mean=True, episodes=20),
    "sac-hopper": Goal("sac", 2100, 3, HOPPER, evaluated=True, mean=True, episodes=20),
    "sac-walker": Goal("sac", 0, 1, WALKER, evaluated=True, judged=False, episodes=20),
    "sac-lunar-lander": Goal("sac", 200, 10, LANDER, evaluated=True, may_miss=1, stop_at=230),
}
MOST_STALE = 0.02


def read_metrics(folder: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def reaches(name: str, goal: Goal, seeds: list[int] | None) -> bool:
    def goes_on(line: dict[str, Any]) -> bool:
        latest = line["evaluation"]
        return not (goal.stop_at and latest and latest["mean_return"] >= goal.stop_at)

    returns, lags = [], []
    for seed in seeds or range(1, goal.seeds + 1):
        with tempfile.TemporaryDirectory() as out:
            run = millpond.train(
                goal.preset,
                seed=seed,
                until_return=None if goal.at_the_end or goal.evaluated else goal.target,
                overrides=goal.overrides,
                library=goal.library,
                plugins=goal.plugins,
                out=out,
                progress=False,
                callback=goes_on,
            )
            if goal.ceiling:
                run["mean_return"] = max(line["mean_return"] or 0 for line in read_metrics(out))
            if goal.evaluated:
                policy = Path(out, "best.safetensors" if goal.stop_at else "")
                lanes = {"env.lanes": min(goal.episodes, 50)}
                run |= evaluate(policy, goal.episodes, 0, deterministic=True, overrides=lanes)
            lags.append(statistics.mean(line["policy_lag"] for line in read_metrics(out)))
        returns.append(run["mean_return"])
        print(
            f"{name} seed {seed}: return {run['mean_return']:.4g} after {run['env_steps']:,} steps "
            f"and {run['wall_seconds']:.0f} s, at a mean lag of {lags[-1]:.1f}; "
            f"dropped {run['dropped_steps'].get('stale', 0)} as stale",
            flush=True,
        )
    if goal.ceiling:
        return bool(max(returns) < goal.target)
    if goal.at_the_end or goal.mean:
        reached = statistics.mean(returns) >= goal.target
    else:
        reached = sum(each < goal.target for each in returns) <= goal.may_miss
    return not goal.judged or (reached and min(lags) >= goal.least_lag)


def drops_little(actors: int, max_lag: int) -> bool:
    """Steady state is the second half of a full run."""
    with tempfile.TemporaryDirectory() as out:
        overrides = {"tables.paths.max_lag": max_lag}
        millpond.train("cartpole", actors=actors, overrides=overrides, out=out, progress=False)
        lines = read_metrics(out)
    middle, last = lines[len(lines) // 2], lines[-1]
    stale = last["dropped_steps"]["stale"] - middle["dropped_steps"]["stale"]
    share = stale / (last["inserted_steps"] - middle["inserted_steps"])
    print(
        f"staleness with {middle['actors']} actors at max_lag {max_lag}: {share:.2%}, "
        f"at {last['steps_per_second']:,.0f} steps/s",
        flush=True,
    )
    return bool(share < MOST_STALE and middle["actors"] == actors)


def main() -> None:
    everything = [*GOALS, "staleness"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(everything)}; default: all")
    parser.add_argument("--seeds", nargs="+", type=int, help="in place of each goal's own")
    arguments = parser.parse_args()
    names = arguments.names or everything
    if unknown := set(names) - set(everything):
        parser.error(f"unknown: {', '.join(unknown)}")
    missed = []
    for name in names:
        if name == "staleness":
            met = [drops_little(actors, max_lag) for actors in (1, 8) for max_lag in (0, 1)]
        else:
            met = [reaches(name, GOALS[name], arguments.seeds)]
        missed += [] if all(met) else [name]
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
