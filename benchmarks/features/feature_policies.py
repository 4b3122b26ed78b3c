"""Using a trained policy, and the start of each command."""

import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import feature_envs
import numpy as np
import torch
from feature_envs import ENVS
from feature_rows import MILLPOND, SB3, Row, command, repeatedly
from stable_baselines3 import PPO

import millpond

NETWORKS = {"MLP": "Floats12", "CNN": "Stack84"}
PLUGIN = ("--plugin", feature_envs.__file__)
SB3_LOADS = f"""
import sys, torch
sys.path.insert(0, {str(Path(__file__).parent)!r})
from stable_baselines3 import PPO
model = PPO.load(sys.argv[1])
"""
SB3_EVALUATES = """
from feature_envs import ENVS
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv
evaluate_policy(model, DummyVecEnv([ENVS[sys.argv[2]]] * 16), int(sys.argv[3]))
"""
SB3_EXPORTS = """
class Actor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.policy = model.policy
    def forward(self, obs):
        return self.policy(obs, deterministic=True)[0]
torch.distributions.Distribution.set_default_validate_args(False)
obs = torch.tensor(model.observation_space.sample())[None].repeat_interleave(2, 0)
torch.onnx.export(Actor().eval(), (obs,), sys.argv[2], dynamic_shapes=({0: "batch"},))
"""
SB3_STARTS = """
from stable_baselines3 import PPO
PPO("MlpPolicy", "Acrobot-v1", n_steps=64, n_epochs=1).learn(64)
"""
SB3_CHECKS = """
import gymnasium
from stable_baselines3.common.env_checker import check_env
check_env(gymnasium.make("Acrobot-v1"))
"""


def script(code: str, *arguments: object) -> float:
    return command(sys.executable, "-c", code, *arguments)


def rows(folder: Path, compile: bool) -> Iterator[Row]:
    def short_run(env: str, out: Path) -> tuple[object, ...]:
        keys = ["env.lanes=16", "actor.chunk_length=4", "learners.main.batch_size=64"]
        keys += ["learners.main.minibatch_size=64", "learners.main.epochs=1"]
        keys += ["policy.normalize_obs=false", "policy.cnn_features=512"]
        keys += ["policy.hidden=[]"] * (env == NETWORKS["CNN"])
        flags = [word for key in keys for word in ("--set", key)]
        return *MILLPOND, "train", "ppo", "--env", env, "--steps", 64, "--out", out, *flags

    @cache
    def our_run(network: str) -> Path:
        command(*short_run(NETWORKS[network], folder / network), *PLUGIN)
        return folder / network

    @cache
    def their_file(network: str) -> Path:
        model = PPO(f"{network.capitalize()}Policy", ENVS[NETWORKS[network]](), n_steps=64)
        model.save(folder / f"{network}.zip")
        return folder / f"{network}.zip"

    def predict(is_ours: bool, network: str, count: int) -> float:
        torch.set_num_threads(1)
        torch.distributions.Distribution.set_default_validate_args(False)
        policy: Any = (
            millpond.load_policy(our_run(network)) if is_ours else PPO.load(their_file(network))
        )
        obs = policy.observation_space.sample()
        obs = obs if count == 1 else np.stack([obs] * count)
        return repeatedly(lambda: policy.predict(obs, deterministic=True))

    def evaluate(is_ours: bool, network: str, episodes: int) -> float:
        if is_ours:
            return command(*MILLPOND, "evaluate", our_run(network), "--episodes", episodes, *PLUGIN)
        return script(SB3_LOADS + SB3_EVALUATES, their_file(network), NETWORKS[network], episodes)

    def export(is_ours: bool, network: str) -> float:
        if is_ours:
            return command(*MILLPOND, "export", our_run(network), "--to", folder / "ours.onnx")
        return script(SB3_LOADS + SB3_EXPORTS, their_file(network), folder / "theirs.onnx")

    def beside_sb3(name: str, unit: str, work: Any, *arguments: object) -> Row:
        return Row(
            name, unit, partial(work, True, *arguments), SB3, partial(work, False, *arguments)
        )

    for network, episodes in zip(NETWORKS, (16, 160), strict=True):
        yield beside_sb3(f"`predict`, {network}, one observation", "call", predict, network, 1)
        yield beside_sb3(f"`predict`, {network}, 256 of them", "call", predict, network, 256)
        name = f"`evaluate`, {network}, {episodes} episodes"
        yield beside_sb3(name, "command", evaluate, network, episodes)
        yield beside_sb3(f"`export`, {network}", "command", export, network)

    def train() -> float:
        return command(*short_run("Acrobot-v1", folder / f"start-{len([*folder.iterdir()])}"))

    def at_a_server(name: str) -> float:
        table = millpond.WindowTable("t", 10)
        with millpond.Server([table], "127.0.0.1:0", out=folder / "server") as server:
            return command(*MILLPOND, name, "--server", server.address)

    def compare() -> float:
        return command(*MILLPOND, "compare", our_run("MLP"), "--metric", "updates")

    yield Row("`train`, one update", "command", train, SB3, partial(script, SB3_STARTS))
    check = partial(command, *MILLPOND, "check-env", "Acrobot-v1")
    yield Row("`check-env`", "command", check, SB3, partial(script, SB3_CHECKS))
    commands = {name: partial(command, *MILLPOND, name) for name in ("--help", "presets", "header")}
    limit = "import typer"
    for name, ours in (commands | {"compare": compare}).items():
        yield Row(f"`{name}`", "command", ours, f"`{limit}`", partial(script, limit))
    limit = "import typer, grpc, numpy"
    for name in ("status", "snapshot"):
        ours = partial(at_a_server, name)
        yield Row(f"`{name}`", "command", ours, f"`{limit}`", partial(script, limit))
