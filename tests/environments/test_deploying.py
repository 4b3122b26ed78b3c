"""`predict`, and the exported files, which must act as it does."""

import re
import subprocess
import sys
import zipfile

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import distributions

import millpond
from in_process import LocalRun, Scripted, registered
from millpond_core.data.tree import dotted, flatten
from millpond_core.policies.base import make_policy
from millpond_core.policies.files.export import export_policy
from millpond_core.policies.files.policy_file import save_policy
from millpond_core.policies.settings import POLICIES as POLICY_KINDS
from millpond_core.policies.spaces.entries import from_env
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.system.plugins import load_plugins
from support import ROOT, run_command

FOUR = spaces.Box(5, 9, (4,))
CHOICE = spaces.Discrete(3, start=-1)
TORQUES = spaces.Box(np.float32([-2, 0]), np.float32([2, 0.1]))
BRANCHING = millpond.Branching(
    {"go": spaces.Discrete(3), "aim": spaces.Box(0, 1, (2,)), "no": None}
)


@millpond.register_encoder("normed")
class Normed(torch.nn.Sequential):
    def __init__(self, space):
        layers = torch.nn.LazyLinear(8), torch.nn.BatchNorm1d(8), torch.nn.Dropout()
        super().__init__(*layers)


def masked(size):
    return spaces.Dict({"x": FOUR, "action_mask": spaces.MultiBinary(size)})


# Each has its observation space, its action space, its algorithm and its keys of [policy].
POLICIES = {
    "mlp": (FOUR, TORQUES, "ppo", {"activation": "elu"}),
    "cnn": (spaces.Box(0, 255, (40, 40, 3), np.uint8), FOUR, "ppo", {"cnn_features": 8}),
    "cnn without its background": (
        spaces.Box(0, 255, (8, 8, 3), np.uint8),
        CHOICE,
        "dqn",
        {"cnn_features": 8, "normalize_images": True, "norm": True},
    ),
    "blocks": (FOUR, TORQUES, "sac", {"blocks": True, "norm": True}),
    "lstm": (FOUR, TORQUES, "ppo", {"core": "lstm"}),
    "gru": (spaces.Discrete(5), CHOICE, "ppo", {"core": "gru"}),
    "masked": (masked(3), CHOICE, "ppo", {}),
    "masked, of two sizes": (masked(5), spaces.MultiDiscrete([2, 3]), "ppo", {}),
    "set": (
        spaces.Dict({"foes": spaces.Box(-1, 1, (5, 2)), "foes_mask": spaces.MultiBinary(5)}),
        CHOICE,
        "ppo",
        {},
    ),
    "branching": (FOUR, BRANCHING, "ppo", {}),
    "nested": (spaces.Tuple([FOUR, CHOICE]), spaces.Dict({"a": CHOICE, "b": TORQUES}), "ppo", {}),
    "asymmetric": (spaces.Dict({"x": FOUR, "y": FOUR}), TORQUES, "ppo", {"critic_only": ["y"]}),
    "own encoder": (FOUR, TORQUES, "ppo", {"encoder": "normed"}),
    "dqn": (masked(3), CHOICE, "dqn", {}),
    "sac": (FOUR, TORQUES, "sac", {}),
}


def random_env(observation_space, action_space):
    """Twelve steps of random observations, whose masks allow each choice's last option."""

    def observe(env):
        observation_space.seed(int(env.np_random.integers(2**31)))
        obs = observation_space.sample()
        if isinstance(obs, dict) and "action_mask" in obs:
            obs["action_mask"][1::3] = 1
        return obs

    def step(env, action):
        assert action_space.contains(action)
        return observe(env), env.np_random.normal(), env.steps == 12, False, {}

    return Scripted(observation_space, action_space, observe, step)


def trained(name):
    """Returns an environment, and a policy with moved normalisers and far from uniform actions."""
    observation, action, algorithm, keys = POLICIES[name]
    keys = {f"policy__{key}": value for key, value in (keys | {"normalize_obs": True}).items()}
    run = LocalRun(registered(lambda: random_env(observation, action)), algorithm, **keys)
    run.train(1)
    with torch.no_grad():
        (run.policy.actor if algorithm == "ppo" else run.policy.tower)[-1].weight.normal_()
    return random_env(observation, action), run.policy


def named(root, tree):
    return {dotted((root, *path)): np.asarray(leaf) for path, leaf in flatten(tree).items()}


@pytest.mark.parametrize("name", POLICIES)
def test_onnxruntime_gives_the_actions_of_predict_over_whole_episodes(name, tmp_path):
    env, policy = trained(name)
    export_policy(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    inputs = [each.name for each in session.get_inputs()]
    outputs = [each.name for each in session.get_outputs()]
    memory = {key: np.ones((1, 64), np.float32) for key in inputs if key.startswith("state.")}
    actions = set()
    for seed in range(2):
        obs, _ = env.reset(seed=seed)
        state = None
        for step in range(12):
            action, state = policy.predict(obs, state)
            feed = named("obs", from_env(env.observation_space, obs))
            feed = {key: value[None] for key, value in feed.items()} | memory
            feed["episode_start"] = np.array([step == 0])
            found = session.run(outputs, {key: feed[key] for key in inputs})
            found = dict(zip(outputs, found, strict=True))
            for key, expected in named("action", action).items():
                assert found[key].dtype == expected.dtype
                np.testing.assert_allclose(found[key][0], expected, atol=1e-4)
            memory = {key: found[f"next_{key}"] for key in memory}
            actions.add(str(action))
            obs, *_ = env.step(action)
    assert len(actions) > 1
    assert bool(memory) == (name in ("lstm", "gru"))
    assert "obs.y" not in inputs


@pytest.mark.parametrize("name", ["lstm", "branching", "nested", "dqn"])
def test_a_batch_gets_the_actions_of_its_rows_and_each_lane_keeps_its_own_memory(name):
    env, policy = trained(name)
    envs = gymnasium.vector.SyncVectorEnv([lambda: random_env(*POLICIES[name][:2])] * 3)
    obs, _ = envs.reset(seed=0)
    state, states = None, [None] * 3
    for step in range(4):
        starts = np.arange(3) == step - 1
        actions, state = policy.predict(obs, state, episode_start=starts)
        rows = zip(
            gymnasium.vector.utils.iterate(envs.observation_space, obs),
            gymnasium.vector.utils.iterate(envs.action_space, actions),
            strict=True,
        )
        for lane, (row, action) in enumerate(rows):
            alone, states[lane] = policy.predict(row, None if starts[lane] else states[lane])
            assert env.action_space.contains(alone)
            torch.testing.assert_close(named("", action), named("", alone))
        obs, *_ = envs.step(actions)
    assert (state is None) == (name != "lstm")


def test_predict_clips_explores_on_request_and_refuses_what_does_not_fit():
    _, policy = trained("lstm")
    obs = np.full((200, 4), 7.0)
    best, state = policy.predict(obs)
    drawn, _ = policy.predict(obs, deterministic=False)
    assert np.ptp(best, axis=0).max() < 1e-5 < np.ptp(drawn, axis=0).min()
    assert all(map(TORQUES.contains, drawn))
    with pytest.raises(millpond.MillpondError, match=r"\{'obs': \[4\]\}, or a batch .* \[3\]"):
        policy.predict(np.zeros(3))
    with pytest.raises(millpond.MillpondError, match="state does not go with"):
        policy.predict(obs[:5], state)


RUN_ALONE = """
import sys, torch
act = torch.export.load("policy.pt2").module()
state = {"state.hidden": torch.ones(1, 64), "state.cell": torch.ones(1, 64)}
outputs = act({"obs": torch.full((1, 4), 6.0), **state, "episode_start": torch.tensor([True])})
assert not any(name.startswith("millpond") for name in sys.modules)
print(*outputs["action"][0].tolist())
"""


def test_the_command_writes_a_pt2_file_that_runs_without_millpond(tmp_path):
    _, policy = trained("lstm")
    save_policy(policy, tmp_path / "policy.safetensors")
    code, output = run_command("export", tmp_path, "--to", tmp_path / "policy.pt2")
    assert (code, "output next_state.cell: float32[N, 64]" in output) == (0, True), output
    printed = subprocess.check_output([sys.executable, "-c", RUN_ALONE], cwd=tmp_path, text=True)
    expected, _ = policy.predict(np.full(4, 6.0))
    np.testing.assert_allclose(np.array(printed.split(), float), expected, atol=1e-5)


def test_a_policy_that_cannot_be_exported_leaves_no_file(tmp_path):
    class Branchy(millpond.Policy):
        def act(self, obs, state, *, deterministic=False):
            return (obs[:, :2] if obs.sum() > 0 else obs[:, 2:]), {}, state

    policy = Branchy(FOUR, TORQUES, millpond.PolicySettings())
    with pytest.raises(millpond.MillpondError, match="not branch on a tensor's values"):
        export_policy(policy, tmp_path / "policy.pt2")
    with pytest.raises(millpond.ConfigError, match="must end in .onnx or .pt2"):
        export_policy(policy, tmp_path / "policy.pt")
    assert not list(tmp_path.iterdir())


def test_the_guides_loop_clears_the_memory_on_each_episodes_first_observation():
    seen = []

    class Counting(millpond.Policy):
        def initial_state(self, lanes):
            return torch.zeros(lanes, dtype=torch.int64)

        def act(self, obs, state, *, deterministic=False):
            seen.append((obs.tolist(), state.tolist()))
            return 0 * obs, {}, state + 1

    def lasting(length):
        def step(env, action):
            return env.steps, 0, env.steps == length, False, {}

        return lambda: Scripted(count, count, lambda env: 0, step)

    count = spaces.Discrete(9)
    envs = gymnasium.vector.SyncVectorEnv([lasting(length) for length in range(1, 5)])
    guide = (ROOT / "docs/guides/deploying.md").read_text()
    loop = re.search(r"obs, _ = envs\.reset.*?(?=```)", guide, re.DOTALL)[0]
    exec(
        loop, {"np": np, "envs": envs, "policy": Counting(count, count, millpond.PolicySettings())}
    )
    assert len(seen) == 100
    assert all(steps == remembered for steps, remembered in seen)


PIXELS = spaces.Box(0, 255, (2, 2), np.uint8)
FRAME = np.uint8([[0, 51], [102, 255]])


class Echo(millpond.Policy):
    def act(self, obs, state, *, deterministic=False):
        return obs, {}, state


@pytest.mark.parametrize(
    ("space", "obs", "is_taken"),
    [
        (PIXELS, FRAME.tolist(), True),
        (PIXELS, np.float32(FRAME), True),
        (PIXELS, FRAME / 255, False),
        (PIXELS, (FRAME > 99).astype(float), False),
        (PIXELS, np.int64(FRAME) + 1, False),
        (spaces.Box(0, 1, (2, 2)), FRAME / 255, True),
        (spaces.Box(0, 1, (2, 2)), FRAME, False),
        (spaces.Box(0, 255, (2, 2)), FRAME, True),
        (FOUR, np.full(4, 6 + 1j), False),
        (FOUR, ["6"] * 4, False),
        (FOUR, np.full(4, 1e300), False),
        (FOUR, torch.full((4,), 6, dtype=torch.bfloat16), True),
        (CHOICE, 1.0, True),
        (CHOICE, 0.6, False),
        (CHOICE, np.nan, False),
    ],
)
def test_predict_takes_another_dtype_only_if_the_numbers_keep_their_meaning(space, obs, is_taken):
    policy = Echo(space, space, millpond.PolicySettings())
    if is_taken:
        np.testing.assert_allclose(policy.predict(obs)[0], torch.as_tensor(obs).float(), rtol=1e-6)
    else:
        with pytest.raises(millpond.MillpondError, match="give it with the dtype and the scale"):
            policy.predict(obs)


@millpond.register_policy("distributed")
class Distributed(millpond.Policy):
    """It has a part for each of the usual distributions, and they all validate their arguments."""

    def __init__(self):
        unit = spaces.Box(0, 1, (2,))
        parts = {"pick": spaces.Discrete(4), "push": unit, "aim": unit, "fire": unit}
        super().__init__(FOUR, spaces.Dict(parts), millpond.PolicySettings())
        self.layer = torch.nn.Linear(4, 4)

    def act(self, obs, state, *, deterministic=False):
        secret_features = self.layer(obs - 7)
        left, right = secret_features.chunk(2, dim=1)
        normal = distributions.Normal(left, right.exp(), validate_args=True)
        parts = {
            "pick": distributions.Categorical(logits=secret_features),
            "push": distributions.Independent(normal, 1),
            "aim": distributions.Beta(1 + left.exp(), 1 + right.exp()),
            "fire": distributions.Bernoulli(logits=left),
        }
        action = {
            name: each.mode if deterministic else each.sample() for name, each in parts.items()
        }
        fields = {name: each.log_prob(action[name]) for name, each in parts.items()}
        return action, fields | {"entropy": parts["aim"].entropy()}, state


def own_example():
    load_plugins([ROOT / "examples/own_policy.py"])
    settings = POLICY_KINDS.parse({"kind": "shared-trunk"}, "policy")
    return make_policy(settings, Spaces(FOUR, spaces.Discrete(3)))


@pytest.mark.parametrize("make", [Distributed, own_example])
def test_a_policy_with_distributions_is_exported_with_no_trace_of_its_source(make, tmp_path):
    policy = make()
    save_policy(policy, tmp_path / "policy.safetensors")
    export_policy(policy, tmp_path / "policy.onnx")
    inputs, _ = export_policy(policy, tmp_path / "policy.pt2")
    found = torch.export.load(tmp_path / "policy.pt2").module()(inputs)
    for name, expected in named("action", policy.predict(inputs["obs"])[0]).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-5)
    with zipfile.ZipFile(tmp_path / "policy.pt2") as archive:
        unpacked = b"".join(map(archive.read, archive.namelist()))
    for data in (unpacked, *(file.read_bytes() for file in tmp_path.iterdir())):
        for trace in (
            rb"\w\.py\b",
            b"secret_features",
            b"self\\.",
            b"site-packages",
            bytes(tmp_path),
        ):
            assert not re.search(trace, data)
    with pytest.raises(ValueError, match="to satisfy the constraint"):
        distributions.Normal(0, -1)
