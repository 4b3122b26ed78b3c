"""An Optuna sweep over PPO's settings, which stops hopeless trials through the callback.

python examples/optuna_sweep.py --trials 12
"""

import argparse
from pathlib import Path
from typing import Any

import optuna

import millpond

STEPS = 65_536
REPORT_EVERY = 8192


def objective(trial: optuna.Trial, folder: Path) -> float:
    def report(line: dict[str, Any]) -> bool:
        """Returns whether the run should go on."""
        if line["env_steps"] % REPORT_EVERY or line["mean_return"] is None:
            return True
        trial.report(line["mean_return"], step=line["env_steps"])
        return not trial.should_prune()

    settings = {
        "learners.main.learning_rate": trial.suggest_float("learning_rate", 1e-6, 1e-2, log=True),
        "learners.main.epochs": trial.suggest_int("epochs", 1, 8),
    }
    summary = millpond.train(
        "cartpole",
        steps=STEPS,
        overrides=settings,
        out=folder / f"trial-{trial.number}",
        callback=report,
        progress=False,
    )
    if summary["stopped_by"] == "callback":
        raise optuna.TrialPruned
    return float(summary["mean_return"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--out", type=Path, default=Path("runs/sweep"), help="a new folder")
    arguments = parser.parse_args()
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=2 * REPORT_EVERY),
    )
    study.enqueue_trial(
        {"learning_rate": 1e-3, "epochs": 4}
    )  # The preset's own is the one to beat.
    study.optimize(lambda trial: objective(trial, arguments.out), arguments.trials)
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    print(f"{len(pruned)} of {arguments.trials} trials were pruned")
    print(f"the best had a mean return of {study.best_value:.0f}, with {study.best_params}")


if __name__ == "__main__":
    main()
