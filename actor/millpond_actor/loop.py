"""The acting loop: join a run, then take credit, step and write until it finishes."""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from prometheus_client import CollectorRegistry, Counter, Gauge

from millpond_actor.driver import Driver
from millpond_actor.environments import open_vector
from millpond_actor.rollout import Rollout
from millpond_actor.settings import ActorSettings, Assignment
from millpond_actor.vectors.seeds import Numbering
from millpond_core.arrays import resolve_device
from millpond_core.client.client import Client
from millpond_core.client.writer import Writer
from millpond_core.errors import MillpondError, RunFinishedError
from millpond_core.policies.base import Policy, make_policy
from millpond_core.proto import replay_pb2 as pb

log = logging.getLogger("millpond")


def first_seed(run_seed: int) -> int:
    """Far from those of runs with neighbouring seeds, and well below those of evaluation."""
    return int(np.random.SeedSequence(run_seed).generate_state(1)[0]) % 2**30


def run_actor(
    client: Client, lanes: int | None, changes: Mapping[str, Any], metrics: CollectorRegistry
) -> None:
    """`changes` are to the run's [actor] section."""
    connection = client._connection
    log.info("waiting for a learner to publish the run's settings")
    if (run := connection.wait_for_run(lambda run: run.settings)) is None:
        log.info("the run has finished")
        return
    job = Assignment.from_json(run.settings)
    lanes = lanes or job.env.lanes
    actor = ActorSettings.parse(job.actor.to_section() | dict(changes), "actor")
    with open_vector(job.env.model_copy(update={"lanes": lanes}), actor) as vector:
        environment = pb.Environment(**vector.identity._asdict(), lanes=lanes)
        spaces = vector.spaces.to_json().encode()
        connection.update_run(pb.Run(spaces=spaces, environment=environment))
        vector.numbering = Numbering(first_seed(job.seed), connection.reserve_seeds)
        seed = int(vector.numbering.take(1)[1][0])
        torch.manual_seed(seed)
        device = resolve_device(job.actor.device)
        policy = make_policy(job.policy, vector.spaces).to(device).eval()
        rollout = Rollout(Driver(vector, policy, device))
        log.info("stepping %d lanes of %s, seeded from %d", lanes, job.env.id, seed)
        with (
            suppress(RunFinishedError),
            client.writer(job.tables, lanes=lanes, chunk_length=job.actor.chunk_length) as writer,
        ):
            _act(writer, policy, rollout, metrics)
    log.info("the run has finished")


def _act(writer: Writer, policy: Policy, rollout: Rollout, registry: CollectorRegistry) -> None:
    steps = Counter("millpond_actor_steps", "Steps taken.", registry=registry)
    episodes = Counter("millpond_actor_episodes", "Episodes ended.", registry=registry)
    blocked = Counter(
        "millpond_actor_blocked_seconds", "Time spent waiting for credit.", registry=registry
    )
    version = Gauge("millpond_actor_policy_version", "The version that acts.", registry=registry)
    loaded = 0
    while True:
        asked = time.monotonic()
        if (newest := writer.next_policy()) is None:
            return
        blocked.inc(time.monotonic() - asked)
        if newest.version != loaded:
            try:
                policy.load_state_dict(newest.weights)
            except RuntimeError as error:
                raise MillpondError(f"the run's weights do not fit this policy: {error}") from None
            loaded = newest.version
            version.set(loaded)
        columns, state = rollout.collect(writer.credit)
        writer.write(columns, state=state)
        steps.inc(columns["reward"].size - int(np.sum(columns.get("skip", 0))))
        episodes.inc(int(np.sum(columns["terminated"] | columns["truncated"])))
