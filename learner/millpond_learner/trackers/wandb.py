"""Logs a run to Weights & Biases, which takes its settings from its own WANDB_ variables."""

import os
from pathlib import Path
from typing import Any

import wandb

from millpond_learner.trackers.base import Tracker

_STEPS = "env_steps"


class WeightsAndBiases(Tracker):
    def __init__(self, folder: Path, run_id: str, config: dict[str, Any]) -> None:
        super().__init__(folder, run_id, config)
        self._run = wandb.init(
            id=run_id,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", "millpond"),
            name=os.environ.get("WANDB_NAME", folder.name),
            dir=os.environ.get("WANDB_DIR", folder),
        )
        self._run.config.update(config, allow_val_change=True)
        # W&B drops whatever is logged behind its own step, as evaluations and resumed runs are.
        self._run.define_metric("*", step_metric=_STEPS)

    def log(self, metrics: dict[str, float], steps: int) -> None:
        self._run.log({**metrics, _STEPS: steps})

    def log_video(self, path: Path, steps: int) -> None:
        self._run.log({"evaluation/video": wandb.Video(str(path), format="gif"), _STEPS: steps})

    def close(self) -> None:
        self._run.finish()
