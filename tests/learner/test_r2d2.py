"""DQN with memory: stored state, burn-in and the targets of a sequence."""

import gymnasium
import numpy as np
import pytest
import torch

from millpond import ConfigError, WindowTable
from millpond.config import sources
from millpond.config.config import Config
from millpond_actor.environments import open_vector
from millpond_actor.recording.rollout import Rollout
from millpond_actor.settings import EnvSettings
from millpond_actor.stepping.driver import Driver
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import QNetworkSettings
from millpond_core.policies.spaces.supported import Spaces
from millpond_learner.algorithms.dqn import DQN
from millpond_learner.maths.sequences import as_sequences, n_step_targets, sequence_priority
from millpond_learner.settings import DQNSettings
from support import TORCH_DEVICES, chunk, lane


def played(core):
    """A table of an actor's steps, in which `q` has the action values that the actor computed."""
    vector = open_vector(EnvSettings(id="CartPole-v1", lanes=3))
    torch.manual_seed(0)
    policy = make_policy(QNetworkSettings(core=core, core_size=8, epsilon_spread=0), vector.spaces)
    act = policy.act

    def recording(obs, state, **options):
        action, _, next_state = act(obs, state, **options)
        return action, {"q": policy.step(obs, state)[0]}, next_state

    policy.act = recording
    rollout = Rollout(Driver(vector, policy, torch.device("cpu")), replays=True)
    table = WindowTable("w", 1000, window=9, stride="chunk", device="cpu")
    for _ in range(12):
        columns, state = rollout.collect(5)
        table.write(columns, state=state)
    del policy.act
    return policy, table


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("burn_in", [0, 4])
@pytest.mark.parametrize("core", ["lstm", "gru"])
def test_a_network_unrolled_from_the_stored_state_gives_the_actors_values(core, burn_in, device):
    policy, table = played(core)
    batch = table.sample(300, device=device)
    assert 0 < batch.info.first[:, 0].sum() < 300
    algorithm = DQN(policy.to(device), DQNSettings(burn_in=burn_in))
    steps = as_sequences(batch, burn_in, gamma=1)
    values, _ = algorithm._unrolled(policy, steps, batch.info.state)
    for n in range(300):
        skipped = 0 if batch.info.first[n, 0] else burn_in
        expected = batch["q"][n, skipped:][batch.info.mask[n, skipped:]]
        torch.testing.assert_close(values[:-1, n][steps.mask[:, n]], expected, rtol=1e-3, atol=1e-6)
    assert algorithm.step(batch)["value_loss"].isfinite()


@pytest.mark.parametrize(
    ("end", "targets"),
    [
        # Rewards are 2, 3, 4 after the burn-in, the next values 20, 30, 40, and gamma is 0.5.
        ("terminated", [2 + 1.5 + 30 / 4, 3 + 2, 4]),
        ("truncated", [2 + 1.5 + 30 / 4, 3 + 2 + 40 / 4, 4 + 20]),
    ],
)
def test_two_step_targets_are_as_worked_by_hand(end, targets):
    table = WindowTable("w", 100, window=6, stride="chunk", alpha=1, device="cpu")
    fields = {"obs": lane(0, 0, 0, 0), "next_obs": lane(0, 0, 0, 0), "action": lane(0, 0, 0, 0)}
    table.write(chunk(4, **fields), priority=np.zeros((4, 1)))
    table.write(chunk(4, reward=lane(1, 2, 3, 4), **fields, **{end: lane(0, 0, 0, 1)}))
    steps = as_sequences(table.sample(1), burn_in=1, gamma=0.5)
    found = n_step_targets(steps, torch.tensor(lane(20.0, 30, 40, 99, 99, 99)), n=2)
    assert found[steps.mask].tolist() == targets
    assert steps.trained.real[:, 0].tolist() == [1, 1, 1, end == "truncated", 0, 0, 0]


def test_a_sequences_priority_mixes_its_largest_and_its_mean_error():
    found = sequence_priority(
        torch.tensor(lane(1.0, -3, 50)), torch.tensor(lane(True, True, False))
    )
    assert found.item() == pytest.approx(0.9 * 3 + 0.1 * 2)


def test_a_terminal_observation_and_padding_never_reach_the_network():
    spaces = Spaces(gymnasium.spaces.Discrete(2, start=5), gymnasium.spaces.Discrete(2, start=3))
    algorithm = DQN(make_policy(QNetworkSettings(core="gru"), spaces), DQNSettings(burn_in=1))
    table = WindowTable("w", 100, window=4, stride="chunk", device="cpu")
    steps = chunk(2, obs=lane(5, 6), next_obs=lane(6, 99), action=lane(3, 4), terminated=lane(0, 1))
    table.write(steps, state=algorithm.policy.initial_state(1))
    errors = algorithm.step(table.sample(1))["priority"]
    assert errors.item() == pytest.approx(0.9 * 1.99 + 0.1 * 1.495, abs=0.05)


DEMOS = {"tables.demos.kind": "window", "tables.demos.load": "demos-v0", "tables.demos.window": 3}
MIXED = DEMOS | {"learners.main.mix": {"demos": 0.5}}


@pytest.mark.parametrize(
    ("preset", "overrides", "reason"),
    [
        ("cartpole-dqn", {"policy.core": "lstm"}, 'stride = "chunk"'),
        ("cartpole-dqn", {"learners.main.burn_in": 2}, "for a policy with a core"),
        ("cartpole-dqn", {"tables.windows.stride": 2}, "every step must start one"),
        ("cartpole-dqn", {"tables.windows.episode_ends": "drop"}, "every step must start one"),
        ("pendulum-sac", {"tables.windows.episode_ends": "cross"}, "steps of one episode"),
        ("pendulum-sac", {"tables.windows.history": 1}, "history = 0"),
        (
            "pendulum-sac",
            {
                "tables.windows.load": "a",
                "tables.windows.samples_per_insert": "none",
                "tables.windows.tolerance": "none",
                "tables.windows.min_size": 1,
            },
            "set mix",
        ),
        ("pendulum-sac", {"learners.main.mix": {"demos": 0.5}}, 'no table "demos"'),
        ("pendulum-sac", MIXED | {"tables.demos.window": 1}, "window = 3"),
        ("pendulum-sac", MIXED | {"tables.demos.min_size": 500}, "could stop its learner"),
        ("pendulum-sac", MIXED | {"policy.normalize_reward": True}, "normalize_reward"),
        ("pendulum-sac", DEMOS | {"learners.main.mix": {"demos": 1}}, "less than 1"),
        ("cartpole-memory-dqn", {"learners.main.burn_in": 12}, "window to 20 or more"),
    ],
)
def test_windows_that_a_learner_would_misread_are_refused(preset, overrides, reason):
    with pytest.raises(ConfigError, match=reason):
        Config.parse(sources.read(preset, overrides))


def test_actors_do_not_write_to_a_table_that_loads_a_dataset():
    assert Config.parse(sources.read("pendulum-sac", MIXED)).assignment.sides[0].tables == [
        "windows"
    ]
