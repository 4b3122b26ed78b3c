"""Seeded fleets of writers that act in a random order."""

import random

import pytest

from flow_rig import Rig
from support import chunk

LANES, LENGTH = 2, 4


class Fleet:
    """Actors that take credit before they step. `versions` has the version of each step's id."""

    def __init__(self, rig, size):
        self.rig, self.versions = rig, []
        self.writers = [None] * size
        for number in range(size):
            self.connect(number)

    def connect(self, number):
        self.writers[number] = self.rig.writer(str(number), resumes=True)
        self.writers[number].ask(LANES, LENGTH)

    def step(self, number):
        """Uses the actor's credit if it has any, and asks for more."""
        writer = self.writers[number]
        if not writer.credits or writer.session.pending:
            return
        length, version, _ = writer.credits.pop()
        writer.write(chunk(length, LANES, start=len(self.versions)), version=version)
        self.versions += [version] * length * LANES
        writer.ask(LANES, LENGTH)


@pytest.mark.parametrize("max_lag", [0, 1, 3])
@pytest.mark.parametrize("seed", range(5))
def test_a_fleet_that_takes_credit_wastes_nothing_and_all_its_actors_get_turns(seed, max_lag):
    """No actor takes longer over a chunk than the learner does over two updates."""
    chance, rig = random.Random(seed), Rig(max_lag=max_lag, lease_seconds=1e6)
    sampler, fleet = rig.sampler(16), Fleet(rig, size=chance.randint(1, 9))
    version = rig.publish()
    for _ in range(20_000):
        rig.wait(chance.random())
        fleet.step(chance.randrange(len(fleet.writers)))
        if chance.random() < 0.3 and len(sampler.got) < version:
            sampler.next()
        if len(sampler.got) == version:  # The learner has had this version's batch.
            assert version - min(fleet.versions[id] for id in sampler.got[-1]) <= max_lag
            for number, writer in enumerate(fleet.writers):
                if writer.credits and writer.credits[-1][1] < version:
                    fleet.step(number)
            version = rig.publish()
        if version > 40:
            break
    served = [id for batch in sampler.got for id in batch]
    assert len(served) == len(set(served)) == 40 * 16
    assert rig.status()["dropped_steps"]["stale"] == 0
    assert min(len(writer.answers) for writer in fleet.writers) >= 80 / len(fleet.writers) / 3
