"""One of mjlab's tasks, as a plugin. It needs the mjlab extra.

millpond train examples/mjlab_cartpole.toml --plugin examples/mjlab_cartpole.py
"""

from typing import Any

import mjlab.tasks  # noqa: F401  (This import fills mjlab's registry.)
from mjlab.envs import ManagerBasedRlEnv
from mjlab.tasks.registry import load_env_cfg

import millpond


@millpond.register_env("Mjlab", vector=True)
def make(lanes: int, task: str, device: str = "cpu") -> Any:
    config = load_env_cfg(task)
    config.scene.num_envs = lanes
    return ManagerBasedRlEnv(config, device)
