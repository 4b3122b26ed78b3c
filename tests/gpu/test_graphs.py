"""What steps and actions cost the host under CUDA graphs, and captures that fail."""

import pytest
import torch

from fixed_batches import CASES, PPO, Training
from millpond import ConfigError, PathTable, WindowTable, make_vector
from millpond_actor.recording.rollout import Rollout
from millpond_actor.stepping.driver import Driver
from millpond_core.execution.runner import Runner
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import POLICIES
from millpond_learner.algorithms.guard import Guard
from millpond_learner.updates import Updater
from support import PRETEND_GPU

pytestmark = pytest.mark.cuda

GPU = torch.device("cuda", 0)
STEPS = ["ppo", "ppo with all of those and masks", "impala", "dqn", "r2d2", "sac"]


class Prepared:
    """Serves one batch again and again, so that only the learner's own work is counted."""

    def __init__(self, training):
        self._batch = next(training)

    def __next__(self):
        return self._batch

    def update_priorities(self, keys, priorities):
        pass


@pytest.mark.parametrize("case", STEPS)
def test_a_gradient_step_costs_at_most_ten_calls(case, machine):
    training = Training(*CASES[case], "cuda", "auto")
    batches = Prepared(training)
    for _ in range(3):
        training.algorithm.update(batches, 0)
    machine.calls = []
    for _ in range(2):
        training.algorithm.update(batches, 0)
    replays = [n for n, name in enumerate(machine.calls) if name == "replay"]
    steps = len(replays) // 2
    assert steps == {"ppo": 16, "impala": 1, "dqn": 2, "r2d2": 2, "sac": 4}.get(case, 12)
    if steps == 1:  # An update is one step, which it surrounds with a schedule and its metrics.
        first, last = machine.calls.index("_foreach_copy_"), machine.calls.index("cat")
        assert last - first <= 10
    else:
        assert (replays[steps - 1] - replays[0]) / (steps - 1) <= 10


@pytest.mark.parametrize("case", STEPS)
def test_an_update_waits_twice_with_its_normalisers_its_checks_and_its_publish(
    case, machine, serve
):
    training = Training(*CASES[case], "cuda", "auto")
    algorithm = training.algorithm
    client = serve((PathTable if training.job.serves_once else WindowTable)("t", device="cpu"))
    batches = Prepared(training)
    batches.status, batches.policy_lag = client.totals, None
    updater = Updater(client, training.job, algorithm, Guard(algorithm), batches, {})
    for _ in range(3):
        updater.update()
    machine.waits = []
    update = updater.update()
    assert (update.execution, len(machine.waits)) == ("cuda-graph", 2)


@pytest.mark.parametrize(
    ("env", "policy"),
    [
        ("CartPole-v1", {"kind": "actor-critic", "normalize_obs": True}),
        ("CartPole-v1", {"kind": "actor-critic", "core": "lstm"}),
        ("Blackjack-v1", {"kind": "q-network"}),
        ("Pendulum-v1", {"kind": "squashed-gaussian"}),
    ],
    ids=str,
)
def test_an_action_costs_at_most_ten_calls(env, policy, machine):
    with make_vector(env, 4) as vector:
        network = make_policy(POLICIES.parse(policy, "policy"), vector.spaces).to(GPU)
        driver = Driver(vector, network, GPU, seed=0, runner=Runner(GPU, [network]))
        driver.warm_up()
        rollout, counts = Rollout(driver), []
        for length in (10, 30):
            machine.calls = []
            rollout.collect(length)
            counts.append(len(machine.calls))
    assert machine.calls.count("replay") >= 30
    assert (counts[1] - counts[0]) / 20 <= 10


def test_a_failed_capture_falls_back_to_eager_and_says_so(machine, caplog):
    machine.fails_to_capture = True
    weights = []
    for compile in ("auto", False):
        training = Training(PPO, device="cuda", compile=compile)
        training.update()
        assert training.execution == "eager"
        weights.append(training.weights())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert caplog.text.count('execution falls back to "eager", because a CUDA graph cannot') == 1


class Drawing(torch.nn.Module):
    static = True

    def with_a_hidden_read(self, mean):
        return torch.distributions.Normal(mean, mean, validate_args=False).sample()

    def on_the_host(self, mean):
        return mean * torch.rand(())


def test_a_capture_that_fails_on_a_read_names_the_line_and_leaves_the_gpu_usable(caplog):
    module = Drawing()
    runner = Runner(GPU, [module])
    draws = {runner.run(module.with_a_hidden_read, torch.ones(1)).item() for _ in range(6)}
    assert (len(draws), runner.execution) == (6, "eager")
    assert "validate_args=False).sample()" in caplog.text


def test_random_numbers_from_the_host_are_refused_since_a_graph_would_repeat_them():
    module = Drawing()
    runner = Runner(GPU, [module])
    runner.run(module.on_the_host, torch.ones(1))
    with pytest.raises(ConfigError, match="draws random numbers on the CPU"):
        runner.run(module.on_the_host, torch.ones(1))


@pytest.mark.timeout(600)
def test_with_compile_true_a_step_is_captured_whether_or_not_it_could_be_fused(caplog):
    weights = []
    for compile in (False, True):
        training = Training(PPO | {"precision": "float32"}, device="cuda", compile=compile)
        training.update()
        weights.append(training.weights())
    assert training.execution == "cuda-graph"
    assert ("the CUDA graph is not fused" in caplog.text) == PRETEND_GPU
    torch.testing.assert_close(*weights, rtol=1e-4, atol=2e-5)
