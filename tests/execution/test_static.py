"""Code that is not static is never recorded, and a promise that is broken is refused."""

import logging
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical

import millpond
from fixed_batches import CHOICE, PPO, Training, each_recording
from millpond import ConfigError
from millpond_core.execution import choice
from millpond_core.execution.static import checked_call, why_not_static
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import ActorCriticSettings
from support import TORCH_DEVICES

CPU = torch.device("cpu")
calls = 0
seen = []


class Plain(millpond.Policy):
    static = True

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.layer = nn.Linear(4, 4)
        self.temperature = 2.0

    def scaled(self, logits):
        return logits

    def act(self, obs, state):
        raise NotImplementedError

    def evaluate(self, batch):
        output = self.layer(batch["obs"])
        choices = Categorical(logits=self.scaled(output[:, 1:]), validate_args=False)
        return millpond.Evaluation(
            choices.log_prob(batch["action"]), choices.entropy(), output[:, 0]
        )


class Counting(Plain):
    def scaled(self, logits):
        global calls
        calls += 1
        return logits / calls


class Annealing(Plain):
    def observe(self, batch):
        self.temperature *= 0.5

    def scaled(self, logits):
        return logits / self.temperature


class Branching(Plain):
    def scaled(self, logits):
        if logits[0, 0] > 0:
            return logits / 2
        return logits


BREAKERS = {
    Counting: "calls += 1",
    Annealing: "/ self.temperature",
    Branching: "if logits[0, 0] > 0",
}
millpond.register_policy("Plain")(Plain)
for each in BREAKERS:
    millpond.register_policy(each.__name__)(each)
    millpond.register_policy(f"Static{each.__name__}")(
        type(each.__name__, (each,), {"static": True})
    )


def weights_after_training(kind, **options):
    global calls
    calls = 0
    training = Training(PPO, {"kind": kind}, **options)
    for _ in range(3):
        training.update()
    return training.execution, training.weights()


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("kind", BREAKERS)
def test_a_policy_that_makes_no_promise_trains_by_default_as_it_does_eagerly(kind, device, caplog):
    caplog.set_level(logging.INFO, "millpond")
    execution, weights = weights_after_training(
        kind.__name__, device=device, compile="auto", steps=10**9
    )
    assert execution == "eager"
    assert f"{kind.__name__} does not say static = True; static code" in caplog.text
    expected = weights_after_training(kind.__name__, device=device)[1]
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


@each_recording
@pytest.mark.parametrize("kind", BREAKERS)
def test_a_broken_promise_is_refused_with_its_line(kind, device, compile):
    with pytest.raises(ConfigError, match="test_static.py, line .*remove static = True") as refusal:
        weights_after_training(f"Static{kind.__name__}", device=device, compile=compile)
    assert BREAKERS[kind] in str(refusal.value)


class Helper:
    calls = 0


def count_in(module):
    module.calls += 1


class Faults(nn.Module):
    static = True

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.stats = SimpleNamespace(calls=0)
        self.helpers = {"a": Helper()}
        self.calls = 0
        self.generator = np.random.default_rng(0)

    def appends(self, x):
        seen.append(1)

    def counts_through_a_variable(self, x):
        stats = self.stats
        stats.calls += 1

    def counts_in_a_helper(self, x):
        self.helpers["a"].calls += 1

    def makes_a_generator(self, x):
        return x + np.random.default_rng().normal()

    def replaces_a_buffer(self, x):
        self.total = self.total + x

    def draws_with_numpy(self, x):
        return x + np.random.normal()

    def draws_with_its_own_generator(self, x):
        return x + self.generator.normal()

    def draws_with_python(self, x):
        return x + random.random()

    def converts(self, x):
        return x.numpy()

    def picks_by_a_mask(self, x):
        return x[x > 0]

    def validates(self, x):
        return Categorical(logits=x)

    def is_right(self, x):
        self.total += x
        return Categorical(logits=x, validate_args=False).sample() + nn.functional.one_hot(
            x.long(), 3
        )


@pytest.mark.parametrize(
    "name", [name for name in vars(Faults) if name.islower() and name[0] != "_"][1:]
)
def test_each_kind_of_fault_is_seen(name):
    module = Faults()
    method = getattr(module, name)
    if name == "is_right":
        checked_call(lambda: method(torch.ones(3)), [module], CPU)
        assert module.total.tolist() == [1, 1, 1]
        return
    with pytest.raises(ConfigError, match=f"line {method.__code__.co_firstlineno + 1} ") as refusal:
        checked_call(lambda: method(torch.ones(3)), [module], CPU)
    assert ("validate_args=False" in str(refusal.value).split(". ")[-1]) == (name == "validates")


def test_a_function_that_is_given_the_module_is_watched_too():
    module = Faults()
    with pytest.raises(ConfigError, match=r"\(module.calls \+= 1\)"):
        checked_call(lambda: count_in(module), [module], CPU)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda layers: setattr(layers[1], "p", 0.0), 'a Dropout uses "p"'),
        (lambda layers: layers[0].requires_grad_(False), "requires_grad has changed"),
    ],
)
def test_a_later_change_to_one_of_torchs_layers_is_refused(change, fault):
    layers = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5))
    _, state = checked_call(lambda: layers(torch.ones(3)), [layers], CPU)
    change(layers)
    with pytest.raises(ConfigError, match=fault):
        state.check()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda policy: policy.actor.append(nn.Dropout()), None),
        (lambda policy: policy.actor.append(type("Own", (nn.ReLU,), {})()), "Own does not say"),
        (lambda policy: policy.actor[0].register_forward_hook(print), "a Linear has a hook"),
        (lambda policy: policy.actor[0].weight.register_hook(print), "a Linear has a hook"),
        (lambda policy: setattr(policy.actor, "forward", print), "a Sequential has a hook"),
    ],
)
def test_every_module_must_be_static_and_have_no_hook(change, reason):
    policy = make_policy(ActorCriticSettings(), CHOICE)
    change(policy)
    found = why_not_static([policy])
    assert found is None if reason is None else found.startswith(reason)


def test_a_hook_on_a_built_in_policy_counts_in_every_autograd_mode():
    policy, obs = make_policy(ActorCriticSettings(), CHOICE), torch.randn(3, 4)
    plain = policy.value(obs, {})
    policy.critic[-1].register_forward_hook(lambda _, __, output: 2 * output)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert policy.value(obs, {}).equal(2 * plain)


def test_with_compile_true_other_code_goes_through_torch_compile_and_keeps_its_state(monkeypatch):
    graphs, real_compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    expected = weights_after_training("Branching")[1]
    monkeypatch.setattr(
        torch, "compile", lambda f, **keys: real_compile(f, backend=backend, **keys)
    )
    monkeypatch.setattr(choice, "_already_compiled", set())
    for kind, name in ((Branching, "evaluate"), (Branching, "forward"), (millpond.PPO, "loss")):
        monkeypatch.setattr(kind, name, getattr(kind, name))
    execution, weights = weights_after_training("Branching", compile=True)
    torch.compiler.reset()
    assert (execution, len(graphs) > 1) == ("compiled", True)  # The first is a trial.
    torch.testing.assert_close(weights, expected)
