"""Which execution a config gets, what happens when that fails, and the precision."""

import logging
from pathlib import Path

import pytest
import torch

from fixed_batches import CHOICE, PPO, TORQUE, Training, each_execution
from millpond import ConfigError
from millpond.config import sources
from millpond.config.config import Config
from millpond_core.execution.runner import Runner
from millpond_learner.algorithms.factory import make_algorithm
from millpond_learner.schedules import value_at


@pytest.mark.parametrize(
    ("preset", "overrides", "execution", "reason"),
    [
        ("cartpole", {}, "eager", "too short"),
        ("cartpole", {"run.steps": 10**7}, "compiled", "long enough"),
        ("cartpole", {"learners.main.compile": True}, "compiled", "compile is true"),
        ("hopper", {}, "compiled", "long enough"),
        ("hopper", {"learners.main.compile": False}, "eager", "compile is false"),
        ("cartpole-memory", {"run.steps": 500_000}, "eager", "too short"),
        ("cartpole-memory", {"run.steps": 10**7}, "compiled", "long enough"),
        ("cartpole-dqn", {}, "eager", "too short"),
        ("cartpole-dqn", {"tables.windows.samples_per_insert": 40}, "compiled", "long enough"),
        ("cartpole-reinforce", {"run.steps": 10**9}, "eager", "batches vary"),
    ],
    ids=str,
)
def test_a_cpu_compiles_a_run_that_repays_it(preset, overrides, execution, reason, caplog):
    caplog.set_level(logging.INFO, "millpond")
    job = Config.parse(sources.read(preset, overrides)).job("main", Path())
    make_algorithm(job, CHOICE, torch.device("cpu"), example=None)
    assert f'execution is "{execution}", because' in caplog.text
    assert reason in caplog.text


def test_a_function_whose_shapes_keep_changing_is_left_eager(caplog):
    layer = torch.nn.ReLU()
    runner = Runner(torch.device("cpu"), [layer], fuses=True)
    sums = [runner.run(layer, torch.ones(n)).sum().item() for n in range(40)]
    assert (sums, runner.execution) == (list(range(40)), "eager")
    assert "shapes of its inputs keep changing" in caplog.text


@each_execution
def test_in_bfloat16_only_the_networks_are_rounded(device, compile):
    results = []
    for precision, way in (("float32", False), ("bfloat16", compile)):
        training = Training(PPO | {"precision": precision}, {}, TORQUE, device, way)
        metrics = [training.update() for _ in range(2)][-1]
        evaluation = training.policy.evaluate(next(training))
        assert {each.dtype for each in (*evaluation, *training.policy.parameters())} == {
            torch.float
        }
        assert torch.backends.cudnn.allow_tf32 == (precision != "float32")
        is_rounded = evaluation.value.equal(evaluation.value.bfloat16().float())
        assert is_rounded == (precision == "bfloat16")
        assert not evaluation.log_prob.equal(evaluation.log_prob.bfloat16().float())
        results.append(metrics)
    assert results[1] == pytest.approx(results[0], rel=0.05, abs=0.01)


def learner_with(**keys):
    overrides = {f"learners.main.{key}": value for key, value in keys.items()}
    return Config.parse(sources.read("cartpole", overrides)).learners["main"]


def test_a_schedule_goes_from_its_start_to_its_end_and_is_saved_as_it_was_given():
    given = {"start": 4, "end": 0, "shape": "Cosine"}
    settings = learner_with(entropy_coef=given, value_coef={"start": 1, "end": 4})
    points = [0, 1 / 3, 1]
    assert [value_at(settings.entropy_coef, p) for p in points] == pytest.approx([4, 3, 0])
    assert [value_at(settings.value_coef, p) for p in points] == pytest.approx([1, 2, 4])
    assert type(settings).parse(settings.to_section(), "main") == settings


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"learning_rate": 0}, "learning_rate = 0: should be greater than 0"),
        ({"learning_rate": True}, "should be a number"),
        ({"entropy_coef": -1}, "entropy_coef = -1: should be greater than or equal to 0"),
        ({"entropy_coef": {"start": 1}}, "a schedule has a start and an end"),
        ({"entropy_coef": {"start": 1, "end": 0, "shape": "steps"}}, '"linear" or "cosine"'),
        ({"learning_rate": {"start": 1, "end": 0}, "desired_kl": 0.1}, "cannot follow a schedule"),
        ({"compile": "always"}, "compile = 'always': should be \"auto\", true or false"),
        ({"precision": "half"}, "should be 'auto', 'float32' or 'bfloat16'"),
    ],
    ids=str,
)
def test_a_wrong_key_is_refused_with_what_it_takes(keys, message):
    with pytest.raises(ConfigError, match=message):
        learner_with(**keys)
