"""PettingZoo's games, with each agent as a lane."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import millpond
from in_process import CPU, LocalRun, registered
from millpond.cli import env_report
from millpond_actor.environments import open_vector
from millpond_actor.evaluate import Contestant
from millpond_actor.recording.rollout import Rollout
from millpond_actor.settings import ActorSettings, EnvSettings
from millpond_actor.stepping.driver import Driver
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import ActorCriticSettings

# `make test-gpu` collects this file too, on machines that have no extras.
simple_adversary_v3 = pytest.importorskip("mpe2.simple_adversary_v3")
simple_spread_v4 = pytest.importorskip("mpe2.simple_spread_v4")
ParallelEnv = pytest.importorskip("pettingzoo").ParallelEnv

# The steps of a game on which each agent acts. "late" joins while "long" is playing.
TURNS = {"short": range(1), "long": range(5), "late": range(2, 4)}


def relay():
    class Relay(ParallelEnv):
        """An agent sees its number, the game's seed and the step, and earns its number + 1."""

        possible_agents = ("short", "long", "late")

        def observation_space(self, agent):
            return spaces.Box(-np.inf, np.inf, (3,), np.float64)

        def action_space(self, agent):
            return spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            self.seed, self.time = seed, 0
            self.agents = ["short", "long"]
            return self.observe(self.agents), {}

        def observe(self, agents):
            number = self.possible_agents.index
            return {
                agent: np.array([number(agent), self.seed, self.time], float) for agent in agents
            }

        def step(self, actions):
            assert set(actions) == set(self.agents)
            self.time += 1
            self.agents = [agent for agent, turns in TURNS.items() if self.time in turns]
            present = {*actions, *self.agents}
            left = {agent: agent not in self.agents for agent in present}
            rewards = {agent: self.possible_agents.index(agent) + 1 for agent in present}
            terminated = {agent: left[agent] and agent != "long" for agent in present}
            truncated = {agent: left[agent] and agent == "long" for agent in present}
            infos = {agent: {"won": agent == "late"} if left[agent] else {} for agent in present}
            return self.observe(present), rewards, terminated, truncated, infos

    return Relay()


RELAY = registered(relay)


@pytest.mark.parametrize("actor", [{}, {"runner": "processes", "workers": 2}])
@pytest.mark.parametrize("core", [None, "gru"])
def test_agents_that_come_and_go_have_each_of_their_steps_stored_once(actor, core, serve):
    client = serve(gamma=1, lam=1, returns="monte_carlo", whole_episodes=True)
    env = EnvSettings(id=RELAY, lanes=2)
    with open_vector(env, ActorSettings(**actor)) as vector, client.writer("paths") as writer:
        policy = make_policy(ActorCriticSettings(core=core, critic=False), vector.spaces)
        rollout = Rollout(Driver(vector, policy, CPU, seed=0))
        for length in (2, 1, 4, 3, 5):
            columns, state = rollout.collect(length)
            writer.write(columns, state=state)
    batch = next(client.sample("paths"))
    stored = [tuple(map(int, row)) for row in batch["obs"].tolist()]
    seeds = {seed for _, seed, _ in stored}
    assert (vector.lanes, len(seeds)) == (6, 6)
    expected = [(n, s, t) for n, turns in enumerate(TURNS.values()) for t in turns for s in seeds]
    assert sorted(stored) == sorted(expected)
    assert batch["seed"].tolist() == [seed for _, seed, _ in stored]
    assert torch.equal(batch["next_obs"][:, 2], batch["obs"][:, 2] + 1)
    last_turn = [turns[-1] for turns in TURNS.values()]
    assert batch.info.returns.tolist() == [(n + 1) * (last_turn[n] + 1 - t) for n, _, t in stored]
    status = client.status()
    assert (status["episodes"], status["mean_return"]) == (18, (1 + 10 + 6) / 3)
    assert status["mean_length"] == (1 + 5 + 2) / 3


def test_an_evaluation_plays_whole_games_and_counts_every_agent():
    env = EnvSettings(id=RELAY, lanes=2, log_info=["won"])
    result = Contestant(LocalRun(RELAY).policy, env, ActorSettings(), 0, True).evaluate(5)
    assert (result["episodes"], result["mean_return"]) == (15, (1 + 10 + 6) / 3)
    assert result["info"] == {"won": 1 / 3}


@pytest.mark.parametrize("algorithm", ["ppo", "impala", "reinforce", "dqn"])
def test_every_algorithm_for_discrete_actions_trains_on_such_a_game(algorithm):
    history = LocalRun(RELAY, algorithm, policy__normalize_obs=True).train(2)
    assert np.isfinite([[*metrics.values()] for metrics in history]).all()


def test_simple_spread_passes_check_env():
    report = env_report.try_env(registered(simple_spread_v4.parallel_env), {"env.lanes": 2}, 50)
    assert (report["lanes"], report["episodes"], report["problems"]) == (6, 12, [])


def test_a_vector_of_agents_that_differ_has_an_entry_for_each_kind():
    with millpond.make_vector(registered(simple_adversary_v3.parallel_env), 2) as vector:
        obs = vector.reset(0)
        step = vector.step({kind: np.zeros(6, int) for kind in obs})
    shapes = {kind: each.shape for kind, each in step.next_obs.items()}
    assert shapes == {"adversary_0": (6, 8), "agent_0": (6, 10)}


def test_a_vector_of_a_game_in_turns_says_whose_turn_it_is():
    with millpond.make_vector(registered(simple_spread_v4.env), 1) as vector:
        vector.reset(0)
        turns = [(vector.acting.argmax(), vector.step(np.zeros(3, int)).skip) for _ in range(4)]
    assert [seat for seat, _ in turns] == [0, 1, 2, 0]
    assert [np.flatnonzero(~skip).tolist() for _, skip in turns] == [[], [], [0], [1]]
