"""Every part of the built-in policies can be recorded, in an actor and in a learner."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from fixed_batches import RECORDED, each_recording
from in_process import LocalRun, registered
from millpond import Branching
from random_spaces import Sampling, random_space

PARTS = spaces.Dict(
    bodies=spaces.Box(-1, 1, (3, 2)),
    bodies_mask=spaces.MultiBinary(3),
    camera=spaces.Box(0, 255, (5, 6, 3), np.uint8),
    secret=spaces.Discrete(3),
)
MOVES = Branching({"wait": spaces.Discrete(2), "shoot": spaces.Box(0, 1, (2,)), "pass": None})


def check_recorded_like_eager(observation, action, algorithm, device, compile, **keys):
    env = registered(lambda: Sampling(observation, action))
    keys |= {"policy__hidden": [8], "policy__cnn_features": 8, "policy__normalize_obs": True}
    results = []
    for way in (False, compile):
        run = LocalRun(env, algorithm, device, way, learners__main__precision="float32", **keys)
        results.append((run.train(4), run.policy.state_dict()))
    assert run.runner.execution == run.algorithm._runner.execution == RECORDED[device]
    torch.testing.assert_close(*results, rtol=2e-3, atol=2e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(16))
def test_random_nested_spaces_are_captured(seed):
    rng = np.random.default_rng(seed)
    both = random_space(rng), random_space(rng)
    core = "gru" if seed % 8 == 0 else None
    check_recorded_like_eager(*both, ["ppo", "impala"][seed % 2], "cuda", "auto", policy__core=core)


@each_recording
def test_norms_blocks_and_the_mean_image_are_recorded(device, compile):
    keys = {f"policy__{key}": True for key in ("norm", "blocks", "normalize_images")}
    check_recorded_like_eager(PARTS["camera"], spaces.Discrete(2), "ppo", device, compile, **keys)


@each_recording
def test_sets_images_a_critics_entry_and_branching_actions_are_recorded(device, compile):
    check_recorded_like_eager(PARTS, MOVES, "ppo", device, compile, policy__critic_only=["secret"])
