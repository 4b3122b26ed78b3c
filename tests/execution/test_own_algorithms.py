"""Algorithms that have networks of their own, and the mistakes that they can make."""

import itertools

import pytest
import torch

import millpond
from fixed_batches import LSTM, PPO, RECORDED, TORQUE, Training, each_execution
from millpond import ConfigError

_numbers = itertools.count()


def training_of(kind, *arguments, **options):
    name = f"own-{next(_numbers)}-{'sac' if issubclass(kind, millpond.SAC) else 'paths'}"
    millpond.register_algorithm(name)(kind)
    keys = PPO if issubclass(kind, millpond.PPO) else {}
    return Training(keys | {"algorithm": name}, *arguments, **options)


def with_a_head(set_up):
    """Returns a PPO whose loss pulls the bias of a further layer up, which is kept in a list."""

    class WithAHead(millpond.PPO):
        static = True

        class Settings(millpond.PPO.Settings):
            unset: millpond.Scheduled | None = None
            head_coef: millpond.Scheduled | None = 2.0

        def __init__(self, policy, settings, paths):
            super().__init__(policy, settings, paths)
            self.heads = [torch.nn.Linear(1, 1).to(next(policy.parameters()).device)]
            set_up(self)

        def loss(self, batch):
            loss, metrics = super().loss(batch)
            return loss - self.scheduled["head_coef"] * self.heads[0].bias.sum(), metrics

    return WithAHead


def trains_both(algorithm):
    algorithm.optimizer = algorithm.make_optimizer(algorithm.policy, algorithm.heads[0])


@each_execution
def test_a_network_of_the_algorithms_is_trained_and_saved(device, compile):
    training = training_of(with_a_head(trains_both), device=device, compile=compile)
    before = training.algorithm.heads[0].bias.item()
    training.update()
    assert training.execution == (RECORDED[device] if compile else "eager")
    # Each of Adam's 16 steps is about the learning rate, since the gradient keeps its sign.
    saved = training.algorithm.state_dict()["heads.0"]["bias"].item()
    assert saved - before == pytest.approx(16 * 1e-3, rel=0.05)


@pytest.mark.parametrize(
    ("set_up", "message"),
    [
        (lambda _: None, "no optimiser trains self.heads.0"),
        (
            lambda self: setattr(self, "other", self.make_optimizer(*self.heads)),
            r"nothing calls self.other.step\(loss\)",
        ),
    ],
)
def test_a_network_that_would_never_be_trained_is_refused(set_up, message):
    with pytest.raises(ConfigError, match=message):
        training_of(with_a_head(set_up)).update()


def test_an_optimiser_of_torchs_keeps_the_step_eager():
    kind = with_a_head(
        lambda self: setattr(self, "sgd", torch.optim.SGD(self.heads[0].parameters()))
    )
    assert training_of(kind, compile="auto", steps=10**9).execution == "eager"


def test_a_weight_that_is_frozen_in_mid_run_stays_as_it_is():
    training = Training(PPO)
    training.update()
    training.policy.critic.requires_grad_(False)
    before = training.weights()
    training.update()
    same = {name for name, each in training.policy.named_parameters() if each.equal(before[name])}
    assert same == {name for name in before if name.startswith("critic")}


class NoMetrics(millpond.GradientAlgorithm):
    def loss(self, batch):
        return self.policy.evaluate(batch).value.sum()


class Forgetful(millpond.SAC):
    def loss(self, batch):
        return super().loss(batch)[0], {}


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (NoMetrics, (), r"must return \(loss, metrics\)"),
        (NoMetrics, (LSTM,), "cannot train a policy with recurrent state"),
        (Forgetful, ({}, TORQUE), 'the temperature needs the metric "entropy"'),
    ],
)
def test_a_mistake_in_a_loss_is_refused_with_its_cure(kind, arguments, message):
    with pytest.raises(ConfigError, match=message):
        training_of(kind, *arguments).update()
