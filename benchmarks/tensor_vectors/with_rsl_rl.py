"""Trains with rsl_rl, under the settings of a Millpond config."""

import time
from collections.abc import Mapping
from typing import Any

from rsl_rl.runners import OnPolicyRunner


def make_runner(
    env: Any, config: Mapping[str, Any], groups: Mapping[str, list[str]], device: str = "cpu"
) -> Any:
    """Returns a runner that logs nothing. `groups` names the actor's and the critic's inputs."""
    policy, table, learner = config["policy"], config["tables"]["paths"], config["learners"]["main"]
    network = {
        "class_name": "MLPModel",
        "hidden_dims": policy["hidden"],
        "activation": policy["activation"],
        "obs_normalization": False,
    }
    gaussian = {"class_name": "GaussianDistribution", "init_std": 1.0, "std_type": "scalar"}
    settings = {
        "num_steps_per_env": config["actor"]["chunk_length"],
        "save_interval": 10**9,
        "obs_groups": dict(groups),
        "actor": network | {"distribution_cfg": gaussian},
        "critic": dict(network),
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": learner["epochs"],
            "num_mini_batches": learner["batch_size"] // learner["minibatch_size"],
            "learning_rate": learner["learning_rate"],
            "schedule": "adaptive",
            "desired_kl": learner["desired_kl"],
            "clip_param": learner["clip"],
            "use_clipped_value_loss": True,
            "value_loss_coef": learner["value_coef"],
            "entropy_coef": learner["entropy_coef"],
            "max_grad_norm": learner["max_grad_norm"],
            "gamma": table["gamma"],
            "lam": table["lam"],
        },
    }
    return OnPolicyRunner(env, settings, log_dir=None, device=device)


def train(runner: Any, config: Mapping[str, Any]) -> float:
    """Trains for `run.steps`. Returns the steps a second after the first update, as ours are."""
    batch_size = config["learners"]["main"]["batch_size"]
    updates = config["run"]["steps"] // batch_size - 1
    runner.learn(1)
    started = time.monotonic()
    runner.learn(updates)
    return float(updates * batch_size / (time.monotonic() - started))
