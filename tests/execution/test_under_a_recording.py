"""What changes between calls still takes effect once a function has been recorded."""

import dataclasses

import pytest
import torch
from prometheus_client import CollectorRegistry

import millpond
from fixed_batches import PPO, RECORDED, Training, each_execution, each_recording
from millpond_actor.environments import open_vector
from millpond_actor.loop import load_published
from millpond_actor.recording.rollout import Rollout
from millpond_actor.settings import EnvSettings
from millpond_actor.stepping.driver import Driver
from millpond_core.execution.runner import Runner
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import ActorCriticSettings
from millpond_core.tensors.convert import resolve_device
from millpond_learner.algorithms.guard import Guard
from millpond_learner.reporting.report import Report
from millpond_learner.saving.saver import restore_run, save_run

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
SCHEDULES = {
    "learning_rate": {"start": 0.004, "end": 0, "shape": "cosine"},
    "entropy_coef": {"start": 0, "end": 30},
}


@millpond.register_algorithm("shrinking-ppo")
class ShrinkingPPO(millpond.PPO):
    static = True

    class Settings(millpond.PPO.Settings):
        size_coef: millpond.Scheduled = 10.0
        value_coef: float = 0.5  # A key may be declared again, with a plain type.

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        size = sum(each.square().sum() for each in self.policy.parameters())
        return loss + self.scheduled["size_coef"] * size, metrics | {"size": size}


def parameters(training):
    return {name: each.to("cpu", copy=True) for name, each in training.policy.named_parameters()}


@each_execution
def test_a_term_that_a_subclass_adds_to_the_loss_changes_the_weights(device, compile):
    sizes = []
    for algorithm, way in (("ppo", False), ("shrinking-ppo", compile)):
        training = Training(PPO | {"algorithm": algorithm}, device=device, compile=way)
        metrics = [training.update() for _ in range(4)]
        sizes.append(sum(each.square().sum().item() for each in parameters(training).values()))
    assert training.execution == (RECORDED[device] if compile else "eager")
    assert sizes[1] < metrics[3]["size"] < metrics[2]["size"] < 0.95 * sizes[0]


@each_recording
def test_schedules_skipped_steps_and_a_resume_take_effect(device, compile, tmp_path):
    def history(way):
        training = Training(PPO | SCHEDULES, device=device, compile=way)
        job = dataclasses.replace(training.job, folder=tmp_path)
        job = dataclasses.replace(job, learner=job.learner.model_copy(update={"device": device}))
        guard = Guard(training.algorithm)
        rates = [training.update(progress)["learning_rate"] for progress in (0, 1 / 3)]
        assert rates == pytest.approx([0.004, 0.003])
        assert not guard.check({})
        save_run(job, training.algorithm, Report(tmp_path, "t", CollectorRegistry()))
        saved = parameters(training)

        training.update(progress=1)  # The learning rate is 0.
        torch.testing.assert_close(parameters(training), saved, rtol=0, atol=0)
        training.spoils = True
        training.update(progress=0.5)
        assert training.algorithm.optimizer.take_step_counts().tolist() == [4, 32]
        training.spoils = False

        restore_run(job, training.algorithm)
        torch.testing.assert_close(parameters(training), saved, rtol=0, atol=0)
        training.update(progress=0.5)
        assert training.algorithm.scheduled["entropy_coef"].item() == 15
        assert training.execution == (RECORDED[device] if way else "eager")
        return training.weights()

    torch.testing.assert_close(history(compile), history(False), **CLOSE)


@each_recording
def test_a_recorded_actor_plays_as_an_eager_one_does_with_new_weights_too(device, compile):
    def chunks(records):
        with open_vector(EnvSettings(id="CartPole-v1", lanes=8)) as vector:
            settings = ActorCriticSettings(core="gru", core_size=4, normalize_reward=True)
            torch.manual_seed(0)
            policy, newer = (make_policy(settings, vector.spaces) for _ in range(2))
            newer.actor[-1].bias.data[1] = 50
            policy.to(where := resolve_device(device))
            runner = Runner(where, [policy] if records else [], fuses=compile is True)
            driver = Driver(vector, policy, where, seed=0, runner=runner)
            if records:
                driver.warm_up()
            rollout = Rollout(driver)
            first = rollout.collect(30)
            load_published(policy, newer.state_dict())
            second = rollout.collect(7)
        assert runner.execution == (RECORDED[device] if records else "eager")
        assert first[0]["terminated"].any()
        assert 0.3 < first[0]["action"].mean() < 0.7 < second[0]["action"].min()
        return first, second

    torch.testing.assert_close(chunks(records=True), chunks(records=False), **CLOSE)
