"""Each evaluation plays the same episodes, and the best policy has a number for its score."""

import json
import math
from concurrent.futures import Future
from contextlib import nullcontext
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import millpond
from in_process import registered
from millpond.config import sources
from millpond.config.config import Config
from millpond.launch.evaluator import EvaluatorProcess, Task
from millpond.launch.user_code import UserCode, pickle_for_services
from millpond_actor.evaluate import Contestant
from millpond_actor.settings import ActorSettings, EnvSettings, EvaluationSettings
from millpond_core.policies.base import make_policy
from millpond_core.policies.files.policy_file import dump_policy
from millpond_core.policies.settings import ActorCriticSettings
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.system.run_folder import read_lines
from millpond_learner.reporting.evaluations import Evaluations

ONE = spaces.Box(-np.inf, np.inf, (1,))


class Waiting(millpond.Policy):
    """It ends each episode at once, unless its prize is in the half that it waits on."""

    def __init__(self, sign):
        super().__init__(ONE, ONE, millpond.PolicySettings())
        self.sign = sign

    def act(self, obs, state, *, deterministic=False):
        return self.sign * (obs - 0.5), {}, state


class Prize(gymnasium.Env):
    """It pays a random prize at its end, which a positive action puts off for three steps."""

    observation_space = action_space = ONE

    def __init__(self, draws_globally=False):
        self.draws_globally = draws_globally

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prize = np.float32((np.random if self.draws_globally else self.np_random).random(1))
        self.steps = 0
        return self.prize, {}

    def step(self, action):
        self.steps += 1
        is_over = action[0] <= 0 or self.steps == 4
        return self.prize, self.prize[0] * is_over, is_over, False, {}


class Prizes:
    """The same as a VecEnv, which has no reset."""

    num_actions = 1

    def __init__(self, lanes):
        self.num_envs = lanes
        self.prize = torch.rand(lanes)
        self.steps = torch.zeros(lanes)

    def get_observations(self):
        return self.prize[:, None]

    def step(self, actions):
        self.steps += 1
        over = (actions[:, 0] <= 0) | (self.steps == 4)
        reward = self.prize * over
        self.prize = torch.where(over, torch.rand(self.num_envs), self.prize)
        self.steps *= ~over
        return self.get_observations(), reward, over, {}


class PrizesWithReset(Prizes):
    def reset(self):
        torch.rand(1)  # It does not draw as the constructor does.
        self.__init__(self.num_envs)


@pytest.mark.parametrize(
    ("make", "is_a_vector", "actor"),
    [
        (Prize, False, {}),
        (lambda: Prize(draws_globally=True), False, {"runner": "processes"}),
        (lambda lanes: gymnasium.vector.SyncVectorEnv([Prize] * lanes), True, {}),
        (Prizes, True, {}),
        (PrizesWithReset, True, {}),
    ],
)
def test_policies_that_end_episodes_at_other_times_play_the_same_ones(make, is_a_vector, actor):
    env = EnvSettings(id=registered(make, is_a_vector), lanes=4)
    players = [Contestant(Waiting(sign), env, ActorSettings(**actor), 0, True) for sign in (1, -1)]
    with players[0].opened() as vector:
        first, second = (player.play(vector, 10) for player in players)
    assert first["mean_length"] + second["mean_length"] == pytest.approx(5)
    assert first["std_return"] > 0.1
    for key in ("mean_return", "std_return", "min_return", "max_return"):
        assert first[key] == pytest.approx(second[key])


def test_an_environment_remembers_nothing_of_the_last_evaluation():
    class Levels(gymnasium.Env):
        observation_space = action_space = spaces.Box(-1, 1, (1,))
        level = 0

        def reset(self, *, seed=None, options=None):
            self.level += 1
            return np.zeros(1), {}

        def step(self, action):
            return np.zeros(1), self.level, True, False, {}

    name = registered(Levels)
    settings = EvaluationSettings(every_steps=1, episodes=1)
    code = UserCode(
        carried=[*pickle_for_services(Config.parse(sources.read({"env": {"id": name}})), False)]
    )
    evaluator = EvaluatorProcess(Task(EnvSettings(id=name), ActorSettings(), settings, 0), code)
    file = dump_policy(make_policy(ActorCriticSettings(), Spaces(*[Levels.action_space] * 2)))
    try:
        assert [evaluator.submit(file).result()["mean_return"] for _ in range(2)] == [1, 1]
    finally:
        evaluator.close()


def evaluate_in_turn(returns, folder):
    """Has a learner record evaluations with these returns. Gives the lines that it has then."""

    def submit(policy_file):
        result = Future()
        result.set_result({"mean_return": returns.pop(0)})
        return result

    report = SimpleNamespace(
        latest={}, trying_to_write=lambda name: nullcontext(), add_evaluation=lambda line: None
    )
    evaluator = SimpleNamespace(every_steps=1, conditions={}, submit=submit)
    evaluations = Evaluations(evaluator, Waiting(1), report, folder)
    for steps in range(1, len(returns) + 1):
        report.latest = {"env_steps": steps, "wall_seconds": 0, "policy_version": steps}
        evaluations.after_update()
    evaluations.finish()
    return [
        (line["mean_return"], line["best"]) for line in read_lines(folder / "evaluations.jsonl")
    ]


def test_a_score_that_is_not_finite_is_a_failed_evaluation(tmp_path, caplog):
    lines = evaluate_in_turn([math.nan, -2, math.inf, -3, -1], tmp_path)
    assert lines == [(-2, True), (-3, False), (-1, True)]
    assert sum("a reward that is not finite" in each for each in caplog.messages) == 2


def test_a_resumed_run_replaces_a_best_policy_that_had_no_score(tmp_path):
    earlier = [(math.nan, True), (7, False)]
    lines = [{"mean_return": score, "best": best, "conditions": {}} for score, best in earlier]
    (tmp_path / "evaluations.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
    (tmp_path / "best.safetensors").touch()
    assert evaluate_in_turn([3], tmp_path)[-1] == (3, True)
    assert (tmp_path / "best.safetensors").stat().st_size
