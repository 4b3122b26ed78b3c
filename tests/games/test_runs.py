"""Runs of games through `train` and the commands."""

import json
import signal

import pytest
import torch
from gymnasium import spaces

import millpond
from in_process import registered
from millpond.config import sources
from millpond.config.config import Config
from millpond.launch.evaluation import evaluate
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import PolicySettings
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.system.plugins import load_plugins
from millpond_core.system.run_folder import describe_more
from support import ROOT, eventually, lines_of

simple_tag_v4 = pytest.importorskip("mpe2.simple_tag_v4")
PLUGIN = ROOT / "tests/plugins/numbered_game.py"
load_plugins([PLUGIN])
TAG = registered(simple_tag_v4.parallel_env)

BIDDING = {
    "env": {"id": "Bids", "lanes": 4},
    "policy": {"kind": "bidder"},
    "learners": {"main": {"algorithm": "raise", "batch_size": 64}},
    "actor": {"compile": False},
}
CHASE = {
    "env": {"id": TAG, "lanes": 2},
    "actor": {"chunk_length": 8},
    "agents": {"adversary_*": "main", "agent_*": "prey"},
    "policy": {"hidden": [8], "critic": True},
    "tables": {"paths": {"max_lag": 0}, "prey": {"kind": "window", "samples_per_insert": 4}},
    "learners": {
        "main": {"batch_size": 96, "minibatch_size": 96},
        "prey": {"algorithm": "dqn", "table": "prey", "batch_size": 8, "policy": {"hidden": [5]}},
    },
}


def bidder(path, bid):
    both = Spaces(spaces.Box(-float("inf"), float("inf"), (4,), "float64"), spaces.Discrete(1000))
    policy = make_policy(PolicySettings(kind="bidder"), both)
    policy.bid.data.fill_(bid)
    millpond.save_policy(policy, path)
    return str(path)


def test_a_further_learner_takes_the_keys_of_policy_that_its_kind_has():
    config = Config.parse(sources.read(CHASE, {"policy.activation": "elu"}))
    prey = config.policies["prey"]
    assert (prey.kind, prey.hidden, prey.activation) == ("q-network", (5,), "elu")
    assert [side.tables for side in config.assignment.sides] == [["paths"], ["prey"]]
    assert Config.parse(config.to_sections()).to_sections() == config.to_sections()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            CHASE
            | {
                "agents": {"adversary_*": "main"},
                "learners": {"main": {}},
                "tables": {"paths": {}},
            },
            'no pattern .* "agent_0": add',
        ),
        (BIDDING | {"agents": {"*": "main", "second": "random"}}, '"second", which fits no agent'),
        (CHASE | {"agents": {"adv*": "main", "*": "pray"}}, "learners.prey .* only main, pray"),
        (BIDDING | {"agents": {"*": "random"}}, 'must give "main" an agent'),
        (BIDDING | {"agents": {"first": "main", "*": "sevn"}}, 'no learner.*did you mean "seven"'),
        (
            BIDDING | {"agents": {"first": "main", "*": "seven"}, "self_play": {}},
            "needs two agents",
        ),
        ({"env": {"id": "CartPole-v1"}, "self_play": {}}, "has one player: leave it out"),
        ({"env": {"id": TAG}, "self_play": {}}, "different observation spaces.*learner of its own"),
        (
            CHASE
            | {"learners": {"main": {}, "prey": {}}, "tables": {"paths": {"max_lag": "none"}}},
            "table",
        ),
        (
            {"env": {"id": TAG}, "agents": {"adv*": "main", "*": "BIDDER"}},
            'but agent "agent_0" has',
        ),
    ],
)
def test_players_that_do_not_fit_the_game_are_refused_before_anything_starts(
    config, message, tmp_path
):
    config = json.loads(json.dumps(config).replace("BIDDER", bidder(tmp_path / "bidder", 1)))
    with pytest.raises(millpond.ConfigError, match=f"(?i){message}"):
        millpond.train(config, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("bid", "tally"), [(3, [0, 0, 5]), (7, [0, 5, 0]), (9, [5, 0, 0])])
@pytest.mark.parametrize("against", ["seven", "a file"])
def test_an_evaluation_counts_wins_draws_and_losses(bid, tally, against, tmp_path):
    bidder(tmp_path / "own", bid)
    against = against if against == "seven" else bidder(tmp_path / "other", 7)
    keys = {"env.id": "Bids", "env.lanes": 2}
    result = evaluate(tmp_path / "own", 5, 0, True, overrides=keys, against=against)
    assert [result[key] for key in ("wins", "draws", "losses")] == tally
    assert (result["episodes"], result["mean_return"]) == (5, (tally[0] - tally[2]) / 5)


def test_an_evaluated_policy_takes_each_seat_in_turn(tmp_path):
    millpond.register_opponent("strong-first")(lambda obs: 9 if obs[0] == 0 else 1)
    bidder(tmp_path / "own", 5)
    keys = {"env.id": "Bids", "env.lanes": 3}
    result = evaluate(tmp_path / "own", 8, 0, True, overrides=keys, against="strong-first")
    assert (result["wins"], result["losses"]) == (4, 4)


def test_a_script_that_ignores_its_mask_is_named(tmp_path):
    load_plugins([ROOT / "examples/board_games.py"])
    millpond.register_opponent("stubborn")(lambda obs: 4)
    keys = {"self_play.past": 1, "self_play.opponents": ["stubborn"], "env.lanes": 8}
    with pytest.raises(millpond.EnvError, match='"stubborn" chose an action that its mask forbids'):
        millpond.train("self-play", env="TicTacToe", overrides=keys, out=tmp_path, in_process=True)


def test_a_team_meets_the_pool_as_one(tmp_path):
    """Predators share their rewards, so one that met its teammates' pool would always draw."""
    config = CHASE | {"self_play": {"past": 1}, "env": {"id": TAG, "lanes": 16}}
    summary = millpond.train(config, steps=4800, out=tmp_path, in_process=True)
    predators, prey = (summary["by_policy"][name]["info"] for name in ("main", "prey"))
    assert predators["wins_against_pool"] > 0.3
    assert predators["losses_against_pool"] == prey["wins_against_pool"] == 0


def test_a_run_that_fails_before_its_first_step_leaves_its_folder_usable(tmp_path):
    with pytest.raises(millpond.ConfigError, match="different observation spaces"):
        millpond.train("ppo", env=TAG, out=tmp_path, in_process=True)
    assert millpond.train(CHASE, steps=96, out=tmp_path, in_process=True)["env_steps"] == 96


@pytest.mark.parametrize("action", [None, 1000])
def test_a_script_that_returns_no_action_is_named(action, tmp_path):
    millpond.register_opponent("forgetful")(lambda obs: action)
    bidder(tmp_path / "own", 5)
    with pytest.raises(millpond.EnvError, match=f'"forgetful" returned {action}'):
        evaluate(tmp_path / "own", 1, 0, True, overrides={"env.id": "Bids"}, against="forgetful")


def test_two_learners_of_two_kinds_train_and_each_policy_can_be_used(tmp_path):
    run = tmp_path / "run"
    keys = {"evaluation.every_steps": 400, "evaluation.episodes": 2}
    summary = millpond.train(CHASE, steps=960, out=run, overrides=keys, progress=False)
    by_policy, of_prey = summary["by_policy"], lines_of(run / "prey")[-1]
    assert summary["mean_return"] == by_policy["main"]["mean_return"] >= 0
    assert of_prey["mean_return"] == of_prey["by_policy"]["prey"]["mean_return"] < 0
    assert "prey: return -" in describe_more(summary)
    assert summary["evaluation"]["mean_length"] == 25
    episodes = [evaluate(each, 2, 0, True)["episodes"] for each in (run, run / "prey")]
    assert episodes == [6, 2]
    assert evaluate(run / "prey", 2, 0, True, against="random")["wins"] == 0

    frozen = {f"learners.{name}.learning_rate": 1e-30 for name in ("main", "prey")}
    again = tmp_path / "again"
    millpond.train(CHASE, steps=480, out=again, start_from=run, overrides=frozen, in_process=True)
    for name in (".", "prey"):
        first, second = (millpond.load_policy(each / name).state_dict() for each in (run, again))
        torch.testing.assert_close(first, second)


def test_a_killed_run_has_the_same_opponents_for_an_actor_with_no_folder(tmp_path, launch):
    saved = bidder(tmp_path / "saved", 500)
    self_play = {"past": 1, "every_steps": 640, "pool": 3, "opponents": [saved]}
    tables = {"paths": {"max_lag": 0}, "games": {"kind": "window", "capacity": 9999}}
    config = Config.parse(sources.read(BIDDING | {"self_play": self_play, "tables": tables}))
    (file := tmp_path / "bids.toml").write_text(config.to_toml())
    (elsewhere := tmp_path / "elsewhere").mkdir()
    run = tmp_path / "run"

    def start(*keys):
        server = millpond.Server(
            [millpond.PathTable("paths", max_lag=0), millpond.WindowTable("games", 9999)],
            "127.0.0.1:0",
        )
        joining = "--server", server.address, "--plugin", PLUGIN
        launch("actor", *joining, cwd=elsewhere)
        sets = [f"--set={key}" for key in ("learners.main.checkpoint_seconds=0.1", *keys)]
        return server, launch("learner", file, *joining, "--steps=1e9", "--out", run, *sets)

    server, learner = start()
    with server:
        eventually(lambda: any(line["env_steps"] > 2000 for line in lines_of(run)), 60)
        learner.send_signal(signal.SIGKILL)
        learner.wait()
    members = sorted(run.glob("pool/*.safetensors"))[-3:]
    bids = {int(millpond.load_policy(each).bid) for each in members}
    bidder(saved, 600)

    server, _ = start("self_play.every_steps=1000000000")
    with server, millpond.Client(server.address) as client:
        eventually(lambda: client.status()["tables"]["games"]["inserted_steps"] > 1000, 60)
        rivals = next(client.sample("games", 2000))["next_obs"][..., 3].unique()
        assert client.status()["info"]["wins_against_pool"] + 0.5 > 0.5
    assert set(rivals.long().tolist()) == bids | {500}
    assert len(bids) == 3
