"""Ordinary torch modules in a user's policy, under each built-in algorithm."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import millpond
from in_process import LocalRun, Scripted, registered

OBS = spaces.Box(0, 20, (2,))
TWO = spaces.Discrete(2)


class Tokens(nn.Module):
    """Passes each number of the observation as a token through a layer for sequences."""

    def __init__(self, layer):
        super().__init__()
        self.embed = nn.Linear(1, 8)
        self.layer = layer

    def forward(self, obs):
        output = self.layer(self.embed(obs[..., None] - 10))
        return (output[0] if isinstance(output, tuple) else output).flatten(1)


class Table(nn.Embedding):
    def forward(self, obs):
        return super().forward(obs[:, 0].long())


class InPlace(nn.Linear):
    def forward(self, obs):
        obs -= 10
        return super().forward(obs)


class Frozen(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(2)
        self.running_mean += 10
        self.eval()


TRUNKS = {
    "dropout": lambda: [Frozen(), nn.Linear(2, 16), nn.ReLU(), nn.Dropout(0.3)],
    "batch norm": lambda: [nn.BatchNorm1d(2, momentum=0.5), nn.Linear(2, 16), nn.RReLU()],
    "lazy": lambda: [Frozen(), nn.LazyLinear(16), nn.LazyBatchNorm1d()],
    "spectral norm": lambda: [Frozen(), nn.utils.parametrizations.spectral_norm(nn.Linear(2, 16))],
    "old weight norm": lambda: [Frozen(), nn.utils.weight_norm(nn.Linear(2, 16))],
    "transformer": lambda: [Tokens(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True))],
    "lstm": lambda: [Tokens(nn.LSTM(8, 8, 2, dropout=0.3, batch_first=True))],
    "sparse embedding": lambda: [Table(20, 16, sparse=True)],
    "in place": lambda: [InPlace(2, 16)],
}


@millpond.register_policy("layered")
class Layered(millpond.Policy):
    class Settings(millpond.PolicySettings):
        trunk: str

    def __init__(self, *given):
        super().__init__(*given)
        self.net = nn.Sequential(*TRUNKS[self.settings.trunk](), nn.Linear(16, 3))

    def q_values(self, obs):
        return self.net(obs)[:, 1:]

    def act(self, obs, state, *, deterministic=False):
        output = self.net(obs)
        choices = torch.distributions.Categorical(logits=output[:, 1:])
        action = choices.sample()
        return action, {"log_prob": choices.log_prob(action), "value": output[:, 0]}, state

    def evaluate(self, batch):
        output = self.net(batch["obs"])
        choices = torch.distributions.Categorical(logits=output[:, 1:])
        return millpond.Evaluation(
            choices.log_prob(batch["action"]), choices.entropy(), output[:, 0]
        )


def first(env):
    env.cue = env.np_random.integers(2)
    return np.float32([9 + 2 * env.cue, 10])


CUE = registered(
    lambda: Scripted(
        OBS,
        TWO,
        first,
        lambda env, a: (np.float32([np.nan] * 2), float(a == env.cue), True, False, {}),
    )
)
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


def run_of(trunk, algorithm, rate, **keys):
    keys |= {"policy__kind": "layered", "policy__trunk": trunk}
    return LocalRun(CUE, algorithm, learners__main__learning_rate=rate, **keys)


@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
@pytest.mark.parametrize("trunk", TRUNKS)
def test_with_frozen_weights_and_no_lag_the_ratio_is_1(trunk, algorithm):
    keys = {"learners__main__minibatch_size": 127} if algorithm == "ppo" else {}
    assert max(each["kl"] for each in run_of(trunk, algorithm, 1e-12, **keys).train(3)) < 1e-9


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
@pytest.mark.parametrize("trunk", TRUNKS)
def test_it_learns_the_cue(trunk, algorithm):
    keys = {"learners__main__gradient_steps": 4} if algorithm == "dqn" else {}
    run = run_of(trunk, algorithm, 0.01, **keys)
    run.train(12)
    with torch.no_grad():
        values = run.policy.eval().q_values(torch.tensor([[9.0, 10], [11, 10]]))
    assert (values.diag() - values.flip(1).diag() > 0.3).all()


@pytest.mark.parametrize("algorithm", ["ppo", "impala", "reinforce", "dqn"])
def test_batch_norm_follows_the_data_unless_it_is_frozen(algorithm):
    run = run_of("batch norm", algorithm, 1e-3)
    run.train(8)
    assert run.policy.net[0].running_mean.tolist() == pytest.approx([10, 10], abs=0.3)
    run = run_of("dropout", algorithm, 1e-3)
    run.train(1)
    assert run.policy.net[0].num_batches_tracked == 0
    assert [each.training for each in run.policy.net] == [False, True, True, True, True]


def test_dqn_trains_in_training_mode_and_takes_its_targets_in_evaluation_mode():
    run = run_of("dropout", "dqn", 1e-3, learners__main__gradient_steps=1)
    run.collect()
    modes = []

    def record(module, given):
        if isinstance(module, nn.Dropout):
            modes.append((torch.is_grad_enabled(), module.training))

    with nn.modules.module.register_module_forward_pre_hook(record):
        run.algorithm.update(run, 0)
    assert modes == [(False, False), (False, False), (True, True)]


@pytest.mark.parametrize("algorithm", ["ppo", "impala", "reinforce", "dqn"])
def test_a_policy_that_changes_its_input_changes_nothing_else(algorithm):
    run = run_of("in place", algorithm, 1e-3)
    seen = set()

    def record(module, given):
        if isinstance(module, InPlace):
            seen.update(given[0].flatten().tolist())

    with nn.modules.module.register_module_forward_pre_hook(record):
        run.train(1)
        assert set(run.collect()["obs"].ravel()) == seen == {9, 10, 11}


def test_an_environment_may_use_autograd():
    def step(env, action):
        x = torch.tensor(3.0, requires_grad=True)
        (x * x).backward()
        return np.float32([0, 0]), x.grad.item(), False, False, {}

    name = registered(lambda: Scripted(OBS, TWO, first, step))
    assert LocalRun(name).train(1)[0]["reward"] == 6


@pytest.mark.parametrize(("trunk", "passes"), [("in place", 0), ("batch norm", 1)])
def test_only_a_policys_own_buffers_cost_it_another_pass_over_the_batch(trunk, passes):
    run = run_of(trunk, "ppo", 0.01, policy__normalize_reward=True)
    with_gradients = []
    evaluate = run.policy.evaluate
    run.policy.evaluate = lambda batch: (
        with_gradients.append(torch.is_grad_enabled()) or evaluate(batch)
    )
    (metrics,) = run.train(1)
    assert with_gradients == [True] * metrics["gradient_steps"] + [False] * passes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("algorithm", ["ppo", "impala", "reinforce"])
def test_what_a_policy_does_to_its_batch_never_reaches_the_loss(algorithm, dtype):
    def metrics(scribbles):
        torch.manual_seed(0)
        run = run_of("in place", algorithm, 0.01)
        evaluate = run.policy.evaluate

        def scribbling(batch):
            log_prob, entropy, value = evaluate(batch)
            if scribbles:
                batch.info.advantage.zero_()
                batch.info.returns.add_(1000)
                batch.info.mask.logical_not_()
            return millpond.Evaluation(log_prob, entropy, value.to(dtype))

        run.policy.evaluate = scribbling
        return run.train(1)

    assert metrics(scribbles=True) == metrics(scribbles=False)
