"""Two loops that add one step at a time. Each side runs them on its own buffer."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
import work
from torch import Tensor, nn

CAPACITY = 100_000
BATCH = 256
_FIRST_STEPS = 2_000

Add = Callable[..., None]
"""Takes obs, action, reward, next_obs, terminated and truncated, as Gymnasium gives them."""

Sample = Callable[[], Sequence[Tensor]]
"""Gives obs, action, reward, next_obs and terminated. All but the observations are [BATCH, 1]."""


def cartpole_steps(act: Callable[[Any], int]) -> Iterator[tuple[Any, ...]]:
    env = gymnasium.make("CartPole-v1")
    obs, _ = env.reset(seed=0)
    while True:
        action = act(obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        yield obs, action, reward, next_obs, terminated, truncated
        obs = env.reset()[0] if terminated or truncated else next_obs


def random_steps(count: int) -> list[tuple[Any, ...]]:
    random = np.random.default_rng(0)
    return list(itertools.islice(cartpole_steps(lambda _: int(random.integers(2))), count))


def add_and_sample(add: Add, sample: Callable[[], object]) -> float:
    """Returns the rounds a second of one `add` and one `sample`, in a buffer that is full."""
    steps = itertools.cycle(random_steps(10_000))
    for step in itertools.islice(steps, CAPACITY):
        add(*step)

    def once() -> None:
        add(*next(steps))
        sample()

    return work.rate(once, 1)


def dqn(add: Add, sample: Sample) -> float:
    """Returns the steps a second of a textbook DQN, which takes a gradient step for each."""
    torch.set_num_threads(1)
    random = np.random.default_rng(0)
    network = nn.Sequential(
        nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)

    @torch.no_grad()
    def act(obs: Any) -> int:
        explores = random.random() < 0.1
        return int(random.integers(2) if explores else network(torch.from_numpy(obs)).argmax())

    for step in random_steps(_FIRST_STEPS):
        add(*step)
    steps = enumerate(cartpole_steps(act))

    def once() -> None:
        number, step = next(steps)
        add(*step)
        obs, action, reward, next_obs, terminated = sample()
        with torch.no_grad():
            next_value = target(next_obs).amax(1, keepdim=True)
        goal = reward + 0.99 * (1 - terminated.float()) * next_value
        loss = nn.functional.smooth_l1_loss(network(obs).gather(1, action), goal)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if number % 500 == 0:
            target.load_state_dict(network.state_dict())

    return work.rate(once, 1)
