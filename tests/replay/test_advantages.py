import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer

from millpond import PathTable
from millpond_core.data.chunk import Chunk
from millpond_replay.tables.paths import scan
from support import DEVICES, ROOT, chunk, lane

CASES = json.loads((ROOT / "tests/cases/advantages.json").read_text())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("step_by_step", [False, True], ids=["one chunk", "whole episodes"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_worked_case_through_a_server(case, step_by_step, device, serve):
    client = serve(gamma=case["gamma"], lam=case["lam"], whole_episodes=step_by_step, device=device)
    columns = {name: lane(*values) for name, values in case["steps"].items()}
    length = len(case["advantage"])
    with client.writer("paths", chunk_length=1) as writer:
        if step_by_step:
            for t in range(length):
                writer.append({name: column[t] for name, column in columns.items()})
        else:
            writer.write(columns)
    batch = next(client.sample("paths", length, timeout=30))
    np.testing.assert_allclose(batch.info.advantage, case["advantage"], atol=1e-5)
    np.testing.assert_allclose(batch.info.returns, case["returns"], atol=1e-5)
    assert (~batch.info.mask).tolist() == case["steps"]["censored"]


@pytest.mark.parametrize("seed", range(10))
def test_agrees_with_stable_baselines3(seed, serve):
    rng = np.random.default_rng(seed)
    length, lanes = map(int, rng.integers(1, 40, 2))
    gamma, lam = rng.uniform(0.8, 1, 2)
    reward, final_value = rng.normal(size=(2, length, lanes)).astype(np.float32)
    values = rng.normal(size=(length + 1, lanes)).astype(np.float32)
    terminated, truncated = rng.random((2, length, lanes)) < 0.1
    ended = terminated | truncated

    peer = RolloutBuffer(length, spaces.Discrete(1), spaces.Discrete(1), "cpu", lam, gamma, lanes)
    peer.rewards[:] = reward + gamma * final_value * (truncated & ~terminated)  # as its PPO does
    peer.values[:], peer.episode_starts[1:] = values[:-1], ended[:-1]
    peer.compute_returns_and_advantage(torch.tensor(values[-1]), ended[-1])

    client = serve(gamma=gamma, lam=lam)
    flags = {"terminated": terminated, "truncated": truncated}
    next_value = np.where(ended, final_value, values[1:])
    with client.writer("paths") as writer:
        writer.write(
            chunk(length, lanes, reward=reward, value=values[:-1], next_value=next_value, **flags)
        )
    batch = next(client.sample("paths", length * lanes))
    order = batch["id"].argsort()
    np.testing.assert_allclose(batch.info.advantage[order], peer.advantages.ravel(), atol=1e-4)
    np.testing.assert_allclose(batch.info.returns[order], peer.returns.ravel(), atol=1e-4)


def served(columns, **settings):
    table = PathTable("paths", gamma=0.5, lam=0.5, **settings)
    table.write(columns)
    return table.sample().info


VALUES = {"value": lane(1, 2, 3), "next_value": lane(2, 3, 8)}


@pytest.mark.parametrize(
    ("ending", "returns"),
    [
        ({"terminated": lane(0, 0, 1)}, [1.75, 1.5, 1]),
        ({"truncated": lane(0, 0, 1)}, [2.75, 3.5, 5]),
        ({}, [2.75, 3.5, 5]),
        ({"ticks": lane(2, 1, 3)}, [1.5, 2, 2]),
        ({"truncated": lane(0, 0, 1), "censored": lane(0, 0, 1)}, [2.25, 2.5, 0]),
    ],
)
def test_monte_carlo_bootstraps_only_where_a_path_ends_without_terminating(ending, returns):
    columns = chunk(3, **VALUES, **ending)
    info = served(columns, returns="monte_carlo")
    assert info.returns.tolist() == returns
    assert info.advantage.equal(served(columns).advantage)


@pytest.mark.parametrize("returns", ["gae", "monte_carlo"])
def test_without_values_the_reward_to_go_is_return_and_advantage(returns):
    info = served(chunk(4, values=False, terminated=lane(0, 0, 1, 1)), returns=returns)
    assert info.returns.tolist() == info.advantage.tolist() == [1.75, 1.5, 1, 1]


def test_a_skipped_row_is_not_there_whatever_it_holds():
    columns = chunk(3, skip=lane(0, 1, 0), reward=lane(1, np.nan, 1), terminated=lane(0, 1, 0))
    assert served(columns).advantage.tolist() == [1.25, 1]


def test_normalisation_is_by_population_deviation_over_unmasked_steps():
    ends = {"truncated": lane(1, 1, 1), "censored": lane(0, 0, 1)}
    info = served(chunk(3, reward=lane(1, 5, 100), **ends), normalize=True)
    assert (info.advantage.tolist(), info.returns.tolist()) == ([-1, 1, 0], [1, 5, 0])
    assert served(chunk(1), normalize=True).advantage.tolist() == [0]


@pytest.mark.parametrize("seed", range(10))
def test_closing_a_chunk_at_once_does_what_linking_and_then_cutting_it_does(seed):
    rng = np.random.default_rng(seed)
    shape, rule = (9, 4), (0.9, 0.8, seed % 2 == 0)
    cells = np.zeros(100, scan.OPEN)
    steps, lanes = np.zeros((2, 100), scan.STEP), np.zeros((2, 4), scan.LANE)
    for version in range(3):
        columns = {name: rng.normal(size=shape) for name in ("reward", "value", "next_value")}
        columns |= {name: rng.random(shape) < 0.2 for name in ("terminated", "truncated", "skip")}
        columns["censored"] = columns["truncated"] & (rng.random(shape) < 0.5)
        columns["skip"][:, version] = True
        written = Chunk.of(columns | {"ticks": rng.integers(1, 4, shape)})
        slots = (1 + rng.permutation(99)[: 9 * 4]).reshape(shape) * written.real
        inputs = scan.inputs(written)

        scan.link(steps[0], cells, lanes[0], slots, inputs, version)
        expected = scan.close(steps[0], cells, lanes[0], True, rule, 7)
        closed = scan.close_chunk(steps[1], lanes[1], slots, inputs, version, rule, 7)
        assert closed.tolist() == expected.tolist()
        assert steps[1].tolist() == steps[0].tolist()
