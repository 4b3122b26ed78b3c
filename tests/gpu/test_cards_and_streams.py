"""Which card and stream a batch is for, what a checkpoint holds, and how often the CPU waits."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from prometheus_client import CollectorRegistry

from millpond import WindowTable
from millpond.config import sources
from millpond.config.config import Config
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.tensors.weights import dump_weights, load_weights
from millpond_learner.algorithms.factory import make_algorithm
from millpond_learner.reporting.report import Report
from millpond_learner.saving.saver import restore_run, save_run
from numbered import Numbered
from support import chunk

pytestmark = pytest.mark.cuda


def filled(serve, device="cpu"):
    client = serve(WindowTable("t", 1000, device=device))
    with client.writer("t") as writer:
        writer.write(Numbered(4).chunk(50))
    return client


def dqn_on_the_gpu(folder, steps=2):
    overrides = {"learners.main.device": "cuda", "learners.main.gradient_steps": steps}
    overrides |= {"learners.main.batches_per_fetch": 1}
    job = Config.parse(sources.read("cartpole-dqn", overrides)).job("main", folder)
    both = Spaces(spaces.Box(-1, 1, (2,)), spaces.Discrete(2))
    return job, make_algorithm(job, both, torch.device("cuda", 0), example=None)


@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_batches_arrive_on_the_callers_card(device, serve):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(1):
        batch = next(filled(serve).sample("t", 4, device=device))
        assert str(filled(serve, device).status()["tables"]["t"]["device"]) == "cuda:1"
    assert {str(each.device) for each in (batch["obs"], batch.info.key)} == {"cuda:1"}


def test_a_batchs_memory_is_kept_for_the_stream_that_took_it(serve, machine):
    from pretend_tensors import streams_told_of

    batches, own = filled(serve).sample("t", 4, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(own):
        batch = next(batches)
    assert streams_told_of(batch["obs"]) == [own]


def test_a_checkpoint_has_the_gpus_generator(tmp_path):
    job, algorithm = dqn_on_the_gpu(tmp_path)
    saved = torch.cuda.get_rng_state()
    save_run(job, algorithm, Report(tmp_path, "windows", CollectorRegistry()))
    torch.cuda.manual_seed(99)
    assert not torch.cuda.get_rng_state().equal(saved)
    restore_run(job, algorithm)
    assert torch.cuda.get_rng_state().equal(saved)


def test_a_publish_waits_once_for_all_its_tensors(machine):
    weights = {str(n): torch.full((3,), n, device="cuda") for n in range(20)}
    machine.waits = []
    payload = dump_weights(weights)
    assert len(machine.waits) == 1
    assert load_weights(np.frombuffer(payload, np.uint8).copy())["19"].tolist() == [19] * 3


def test_off_policy_steps_share_one_wait_and_every_priority_is_sent(machine, tmp_path):
    table, sent = WindowTable("t", 1000, window=3, device="cuda"), []
    obs = torch.rand(50, 4, 2)
    table.write(chunk(50, 4, obs=obs, next_obs=obs, action=torch.zeros(50, 4, dtype=torch.int64)))

    class Batches:
        def __next__(self):
            return table.sample(8)

        def update_priorities(self, keys, priorities):
            sent.append((len(keys), len(priorities)))

    _, algorithm = dqn_on_the_gpu(tmp_path, steps=40)
    machine.waits = []
    algorithm.update(Batches(), 0.0)
    assert (len(machine.waits), sent) == (1, [(8, 8)] * 40)
