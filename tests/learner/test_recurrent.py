"""Recurrent PPO on what a real actor's rollout of the example game sends through a real server."""

import copy
from pathlib import Path

import pytest
import torch

from millpond import make_vector
from millpond.config import sources
from millpond.config.config import Config
from millpond_actor.recording.rollout import Rollout
from millpond_actor.stepping.driver import Driver
from millpond_core.data.batch import real_steps
from millpond_core.execution.precision import set_precision
from millpond_core.policies.base import make_policy
from millpond_learner.algorithms.optimizer import Optimizer
from millpond_learner.algorithms.ppo import PPO
from millpond_learner.maths.batches import minibatch, shuffled_minibatches, single_steps
from support import GALLERY, TORCH_DEVICES

LANES, LENGTH = 16, 12


def collected(gallery, core):
    overrides = {"policy.core": core, "actor.chunk_length": LENGTH}
    overrides |= {"learners.main.batch_size": 2 * LANES * LENGTH}
    overrides |= {"learners.main.minibatch_size": 100}
    config = Config.parse(sources.read(GALLERY / "gallery.toml", overrides))
    torch.manual_seed(0)
    with make_vector("Gallery", LANES, library=gallery, options={"ticks": 17}) as vector:
        policy = make_policy(config.policy, vector.spaces)
        policy.actor[-1].weight.data *= 100  # or every output would be near zero, and so alike
        rollout = Rollout(Driver(vector, policy, torch.device("cpu"), seed=0))
        chunks = [rollout.collect(length) for length in (LENGTH, LENGTH - 3)]
    return policy, config.job("main", Path()), chunks


def served(client, chunks, options):
    with client.writer("paths") as writer:
        for columns, state in chunks:
            writer.write(columns, state=state, version=0)
    with client.sample("paths", timeout=30, **options) as batches:
        return next(batches)


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("core", ["gru", "lstm"])
def test_the_learner_scores_steps_as_the_actor_did(core, device, gallery, serve):
    policy, job, chunks = collected(gallery, core)
    set_precision("float32", [policy])  # The actor ran on the CPU, and so without TF32.
    options = PPO(policy.to(device), job.learner, job.paths).sample_options() | {"device": device}
    batch = served(serve(), chunks, options)
    assert batch.info.first[1:].any()
    assert batch.info.state["hidden"].any()
    assert len(single_steps(batch).info.mask) == LANES * (2 * LENGTH - 3) > batch.info.mask.sum()
    parts = [minibatch(batch, rows) for rows in shuffled_minibatches(batch.info.mask, 100, 1)]
    assert [part.info.mask.shape for part in parts] == [(LENGTH, 8)] * 4
    for part in (batch, *parts):
        evaluation = policy.evaluate(part)
        for name in ("log_prob", "value", "log_prob_parts"):
            torch.testing.assert_close(getattr(evaluation, name), part[name], atol=2e-5, rtol=0)
        assert evaluation.value.ne(0).equal(real_steps(part))


def test_a_censored_steps_reward_changes_no_gradient(gallery, serve, monkeypatch):
    policy, job, chunks = collected(gallery, "lstm")

    def gradients(changed):
        edited = copy.deepcopy(chunks)
        for columns, _ in edited:
            columns["reward"][changed(columns)] += 1000
        ppo = PPO(policy, job.learner, job.paths)
        found = []

        def record(optimizer, gradient, *_):
            found.append(gradient)

        monkeypatch.setattr(Optimizer, "apply", record)
        torch.manual_seed(0)
        metrics = ppo.update(iter([served(serve(), edited, ppo.sample_options())]), 0)
        assert {"kl", "kl_kind", "kl_wait", "kl_shoot"} <= metrics.keys()
        return torch.cat(found)

    assert sum(columns["censored"].sum() for columns, _ in chunks) > 3
    unchanged = gradients(lambda columns: columns["terminated"] & False)
    assert gradients(lambda columns: columns["censored"] == 1).equal(unchanged)
    assert not gradients(lambda c: c["truncated"] & (c["censored"] == 0)).equal(unchanged)
