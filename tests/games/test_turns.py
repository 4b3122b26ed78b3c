"""Games in turns, played by a real actor into real tables, beside a learner that is the test."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from prometheus_client import CollectorRegistry

import millpond
from in_process import registered
from millpond.cli import env_report
from millpond.config import sources
from millpond.config.config import Config
from millpond_actor.loop import run_actor
from millpond_core.client.run import RunClient
from millpond_core.policies.base import make_policy
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.system.plugins import load_plugins
from millpond_learner.reporting.report import Report
from millpond_learner.saving.opponents import OpponentFiles
from support import ROOT, eventually

pettingzoo = pytest.importorskip("pettingzoo")
load_plugins([ROOT / "tests/plugins/numbered_game.py"])

# The agent, the moves before its turn and before its next one, its reward, and how it ends.
BY_HAND = [
    (0, 0, 3, 1 + 2 + 4, ""),
    (0, 3, 4, 8, ""),
    (0, 4, 5, 16, "truncated"),
    (1, 1, 3, 2 + 4, "terminated"),
    (2, 2, 5, 4 + 8 + 16, ""),
    (2, 5, 6, 32, ""),
    (2, 6, 7, 64, "terminated"),
]
BIDDING = {"env.id": "Bids", "policy.kind": "bidder", "learners.main.algorithm": "raise"}


@contextmanager
def acting(tables, overrides, sections=None, actors=1):
    """Yields a learner's client, its config, and a new policy for each learner that plays."""
    sections = {
        "tables": {each.name: {"kind": each.describe()["settings"]["kind"]} for each in tables}
    } | (sections or {})
    config = Config.parse(sources.read(sections, {"actor.compile": False} | overrides))
    with (
        millpond.Server(tables, "127.0.0.1:0") as server,
        RunClient(server.address) as client,
        ThreadPoolExecutor() as pool,
    ):

        def act():
            with RunClient(server.address) as own:
                run_actor(own, None, {"max_failures": 1}, CollectorRegistry())

        running = [pool.submit(act) for _ in range(actors)]
        client.announce(config.assignment.to_json())
        try:
            eventually(lambda: client.run().spaces or running[0].done())
            spaces = client.run().spaces or running[0].result()
            policies = {
                side.name: make_policy(side.policy, Spaces.from_json(spaces, side.tables[0]))
                for side in config.assignment.sides
            }
            yield client, config, policies
        finally:
            client.finish()
            for each in running:
                each.result(30)


def steps_of(batch):
    """Returns each step as a row of `BY_HAND`, after its game's seed."""
    before, after = (batch[name]["observation"].long().tolist() for name in ("obs", "next_obs"))
    ends = np.select([batch["terminated"], batch["truncated"]], ["terminated", "truncated"], "")
    assert [each[:2] for each in before] == [each[:2] for each in after]
    rows = zip(before, after, batch["reward"].tolist(), ends.tolist(), strict=True)
    return [(b[1], (b[0], b[2], a[2], reward, end)) for b, a, reward, end in rows]


@pytest.mark.parametrize(
    ("mask_in", "actor"), [("obs", {}), ("info", {}), ("obs", {"actor.workers": 2})]
)
def test_each_stored_step_runs_from_one_turn_to_the_next(mask_in, actor):
    table = millpond.PathTable("paths", gamma=0.5, lam=1, whole_episodes=True, device="cpu")
    keys = {"env.id": "NumberedTurns", "env.lanes": 2, "env.kwargs.mask_in": mask_in}
    keys |= {"actor.chunk_length": 2, "policy.normalize_obs": True, "env.log_info": ["seat"]}
    with acting([table], keys | actor) as (client, _, policies), client.sample("paths", 140) as s:
        client.publish(policies["main"].state_dict())
        batch, status = next(s), client.status()
    steps = steps_of(batch)
    whole_games = sorted({seed for seed, _ in steps})[:12]
    for game in whole_games:
        assert sorted(step for seed, step in steps if seed == game) == BY_HAND
    moves = batch["obs"]["observation"][:, 2].long()
    assert batch["obs"]["action_mask"].argmin(1).equal(moves % 3)
    assert (batch["action"] != moves % 3).all()
    # Each agent's rewards are discounted by its own turns, and by nobody else's.
    of_c = {
        step[1]: batch.info.returns[n].item() for n, (_, step) in enumerate(steps) if step[0] == 2
    }
    assert of_c == pytest.approx({2: 28 + 32 / 2 + 64 / 4, 5: 32 + 64 / 2, 6: 64}, abs=1e-4)
    # A return also has the rewards from before the agent's first turn.
    seats, seeds = batch["obs"]["observation"][:, :2].T
    own = [batch["raw_reward"][(seats == n) & (seeds == whole_games[0])].sum() for n in range(3)]
    assert (own, [*status["info"]]) == ([31, 7, 127], ["seat"])


def test_windows_follow_one_agent_over_the_turns_of_the_others():
    table = millpond.WindowTable("windows", 400, window=2, min_size=300, device="cpu")
    keys = {"env.id": "NumberedTurns", "env.lanes": 3, "actor.chunk_length": 2}
    with acting([table], keys | {"learners.main.algorithm": "dqn"}) as (client, _, policies):
        client.publish(policies["main"].state_dict())
        batch = next(client.sample("windows", 300))
    before, after = (batch[name]["observation"][..., 2] for name in ("obs", "next_obs"))
    pairs = {(*b, *a) for b, a in zip(before.tolist(), after.tolist(), strict=True)}
    assert pairs == {
        *[(0, 3, 3, 4), (3, 4, 4, 5), (4, 0, 5, 0), (1, 0, 3, 0)],
        *[(2, 5, 5, 6), (5, 6, 6, 7), (6, 0, 7, 0)],
    }


@pytest.mark.parametrize("core", ["gru", "lstm"])
def test_a_recurrent_policy_keeps_a_state_for_each_seat(core):
    """The learner gets the actor's values only if it starts from the state that the actor had."""
    table = millpond.PathTable("paths", device="cpu")
    keys = {"env.id": "NumberedTurns", "env.lanes": 3, "actor.chunk_length": 4}
    keys |= {"policy.core": core, "policy.normalize_obs": True}
    with acting([table], keys) as (client, _, policies), client.sample("paths", 400, length=4) as s:
        client.publish(policies["main"].state_dict())
        batch = next(s)
    real, policy = batch.info.mask, policies["main"]
    assert (~batch.info.first[0]).any()
    torch.testing.assert_close(policy.evaluate(batch).value[real], batch["value"][real])
    # Each seat's memory holds its own turns of this game, and nothing else.
    for step, lane in (batch.info.first & real).nonzero().tolist():
        obs = {name: leaf[step, lane][None] for name, leaf in batch["obs"].items()}
        afresh = policy.value(obs, policy.initial_state(1))
        torch.testing.assert_close(afresh[0], batch["value"][step, lane])


def test_a_step_whose_turn_spans_a_publish_keeps_its_version_and_is_not_dropped():
    table = millpond.PathTable("paths", max_lag=0, device="cpu")
    keys = BIDDING | {"env.lanes": 1, "actor.chunk_length": 1}
    with acting([table], keys) as (client, _, policies), client.sample("paths", 2) as batches:
        taken = []
        for version in range(1, 21):
            policies["main"].bid.data.fill_(version)
            assert client.publish(policies["main"].state_dict()) == version
            taken.append(next(batches))
        dropped = client.status()["tables"]["paths"]["dropped_steps"]
    assert not any(dropped.values())
    assert all(each.info.version.equal(each["action"]) for each in taken)
    assert [each["action"].min().item() for each in taken[:4]] == [1, 1, 3, 3]


def test_a_script_plays_its_seat_and_the_loser_sees_its_loss():
    table = millpond.PathTable("paths", device="cpu")
    sections = {"agents": {"first": "main", "*": "seven"}}
    with acting([table], BIDDING | {"env.lanes": 4}, sections) as (client, _, policies):
        client.publish(policies["main"].state_dict())
        batch = next(client.sample("paths", 64))
    assert (batch["obs"][:, 0].unique().tolist(), batch["action"].unique().tolist()) == ([0], [0])
    assert batch["next_obs"][:, 3].unique().tolist() == [7]
    assert batch["reward"].equal(-batch["terminated"].float())


def test_a_pool_keeps_its_weights_for_whole_games_and_records_nothing(tmp_path):
    table = millpond.PathTable("paths", max_lag=0, whole_episodes=True, device="cpu")
    self_play = {"past": 1, "every_steps": 1, "pool": 2, "opponents": ["seven"]}
    keys = BIDDING | {"env.lanes": 4, "actor.chunk_length": 1}
    with (
        acting([table], keys, {"self_play": self_play}) as (client, config, policies),
        client.sample("paths", 200) as batches,
    ):
        policy, report = policies["main"], Report(tmp_path, "paths", CollectorRegistry())
        pool = OpponentFiles(client, config.job("main", tmp_path), report)
        pool.start(policy)
        for bid in (10, 20):
            policy.bid.data.fill_(bid)
            report.latest = {"env_steps": bid}
            pool.after_update(policy)
        policy.bid.data.fill_(15)
        eventually(lambda: client.status()["policy_versions"]["main/opponents"] == 3)
        client.publish(policy.state_dict())
        batch = [next(batches) for _ in range(2)][1]
        info = client.status()["info"]
    assert batch["action"].unique().tolist() == [15]
    assert batch["obs"][:, 0].mean().item() == pytest.approx(0.5, abs=0.05)
    rivals = {}
    for _, seed, _, rival in batch["next_obs"].long().tolist():
        rivals.setdefault(seed, set()).add(rival)
    assert {tuple(each) for each in rivals.values()} == {(7,), (10,), (20,)}
    last = batch["terminated"]
    assert batch["reward"][last].equal((15 - batch["next_obs"][last, 3]).sign().float())
    assert info["wins_against_pool"] + info["losses_against_pool"] == 1
    assert 0.4 < info["wins_against_pool"] < 0.9
    assert [each.stem.lstrip("0") for each in sorted(tmp_path.glob("pool/*"))] == ["10", "20"]


@pytest.mark.parametrize("sizes", [(7, 12), (12, 7)])
def test_two_learners_with_no_lag_never_wait_for_a_lease_and_one_that_ends_sets_no_pace(sizes):
    """A lease lasts an hour here, so actors that held each other's credit would wait for good."""
    tables = [
        millpond.PathTable(name, max_lag=0, policy=name, lease_seconds=3600, device="cpu")
        for name in ("main", "other")
    ]
    sections = {
        "agents": {"first": "main", "second": "other"},
        "learners": {name: {"algorithm": "raise", "table": name} for name in ("main", "other")},
    }
    keys = {"env.id": "Bids", "policy.kind": "bidder", "env.lanes": 2, "actor.chunk_length": 4}
    with acting(tables, keys, sections, actors=3) as (client, _, policies):

        def learn(name, size, updates):
            policy = policies[name]
            with client.sample(name, size, timeout=20) as batches:
                for _ in range(updates):
                    client.publish(policy.state_dict(), name=name)
                    batch = next(batches)
            if name == "other":
                policy.bid.data.fill_(99)
                client.publish_last(policy.state_dict(), name=name, after_version=0)
            return batch

        with ThreadPoolExecutor() as pool:
            main, other = pool.map(learn, ("main", "other"), sizes, (150, 30))
        results = client.status()["by_policy"]
    assert (main["obs"][:, 0].unique().tolist(), other["obs"][:, 0].unique().tolist()) == ([0], [1])
    assert main["next_obs"][:, 3].unique().tolist() == [99]
    assert (results["main"]["mean_return"], results["other"]["mean_length"]) == (-1, 2)
    assert results["other"]["mean_return"] == 0


def test_the_limiter_of_one_learner_holds_the_actors_of_both():
    tables = [
        millpond.PathTable("paths", device="cpu"),
        millpond.WindowTable("windows", 9999, samples_per_insert=1, tolerance=20, device="cpu"),
    ]
    sections = {
        "agents": {"first": "main", "second": "other"},
        "learners": {"main": {}, "other": {"algorithm": "dqn", "table": "windows"}},
    }
    with acting(tables, {"env.id": "Bids", "env.lanes": 2}, sections) as (client, _, policies):
        for name, policy in policies.items():
            client.publish(policy.state_dict(), name=name)
        with client.sample("paths", 200, timeout=1) as batches:
            with pytest.raises(TimeoutError):
                next(batches)
            with client.sample("windows", 10) as windows:
                for _ in range(25):
                    next(windows)
            assert len(next(batches)["reward"]) == 200


def test_a_player_that_waits_in_a_parallel_game_has_no_step():
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel

    name = registered(
        lambda: turn_based_aec_to_parallel(pettingzoo.make("aec", "classic/tictactoe-v3"))
    )
    table = millpond.PathTable("paths", device="cpu")
    with acting([table], {"env.id": name, "env.lanes": 4}) as (client, _, policies):
        client.publish(policies["main"].state_dict())
        batch = next(client.sample("paths", 300))
    before, after = (batch[each]["observation"].sum((1, 2, 3)) for each in ("obs", "next_obs"))
    assert (after - before)[~batch["terminated"]].unique().tolist() == [2]
    assert set(batch["reward"][batch["terminated"]].tolist()) >= {-1, 1}


@pytest.mark.parametrize("name", ["classic/tictactoe-v3", "classic/connect_four-v3"])
def test_pettingzoos_own_games_pass_check_env(name):
    report = env_report.try_env(
        registered(lambda: pettingzoo.make("aec", name)), {"env.lanes": 2}, 100
    )
    assert (report["problems"], report["episodes"] > 0, report["mean_return"]) == ([], True, 0)


def test_check_env_tries_each_kind_of_agent():
    tag = pytest.importorskip("mpe2.simple_tag_v4")
    report = env_report.try_env(registered(tag.parallel_env), {"env.lanes": 2}, 30)
    assert (report["problems"], [*report["observation"]]) == (
        [],
        ["adversary_0: obs", "agent_0: obs"],
    )
