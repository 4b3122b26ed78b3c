"""Seeded worlds, in which every message takes its own time and anything may break.

The samplers are the client's own mergers, and the servers have their own conversations. Clocks
stand still unless a world moves them, so whatever waits for a lease to run out waits for ever.
"""

import os
import random
from collections import deque
from functools import partial

import pytest

from flow_rig import FakeSampler, Rig
from millpond import PathTable, WindowTable
from support import chunk

SEEDS = range(int(os.environ.get("FLOW_SEEDS", "40")))
LANES, LENGTH = 2, 4


class World:
    """Has shards, actors that take credit, and one learner of one or more ranks.

    The learner takes `takes` batches for each update, and then publishes `publishes` times.
    """

    def __init__(self, chance, make_tables, sizes, *, shards, ranks, takes=1, publishes=1, **asked):
        self.chance, self.takes, self.publishes = chance, takes, publishes
        self.rigs = [Rig(*make_tables(), shard=f"{n}/{shards}") for n in range(shards)]
        self.versions, self.everyone, self.unnoticed = [], [], []
        self.version = self.updates = 0
        self.on_their_way = [deque() for _ in self.rigs]  # These are publishes.
        self.max_lag = self.rigs[0].tables[0].describe()["settings"].get("max_lag")
        self._open = partial(FakeSampler, self.rigs, sizes, prompt=False, **asked)
        self.ranks = [None] * ranks
        self.start_learner()
        self.deliver_all()
        self.actors = [(chance.choice(self.rigs), None) for _ in range(chance.randint(1, 6))]
        self.slow = chance.randrange(len(self.actors))  # These step only when all else waits.
        for number in range(len(self.actors)):
            self.connect_actor(number)
        self.publish()

    def new_sampler(self, **seat):
        sampler = self._open(**seat)
        sampler.on_use = partial(self.check_lag, sampler)
        self.everyone.append(sampler)
        return sampler

    def start_learner(self):
        seat = {"group": f"g{len(self.everyone)}", "world_size": len(self.ranks)}
        self.ranks = [
            self.new_sampler(seat=seat | {"rank": rank} if len(self.ranks) > 1 else None)
            for rank in range(len(self.ranks))
        ]
        self.ranks[0].published, self.goal = self.version, self.takes

    def check_lag(self, sampler, ids):
        """A rank that does not publish can only go by what its servers have told it."""
        known = max(sampler.published, min(each._version for each in sampler.merger.inboxes))
        if self.max_lag is not None:
            assert known - min(self.versions[id] for id in ids) <= self.max_lag

    def publish(self):
        self.version += 1
        self.ranks[0].published = self.version
        for rig, queue in zip(self.rigs, self.on_their_way, strict=True):
            queue.append(rig.publish)

    def connect_actor(self, number):
        rig, _ = self.actors[number]
        self.actors[number] = rig, rig.writer(str(number), resumes=True)
        self.actors[number][1].ask(LANES, LENGTH)

    def step(self, writer):
        length, version, _ = writer.credits.pop()
        first = len(self.versions)
        self.versions += [version] * length * LANES
        writer.write(chunk(length, LANES, start=first), version=version)
        writer.ask(LANES, LENGTH)

    def update(self):
        self.updates += 1
        self.goal += self.takes
        for _ in range(self.publishes):
            self.publish()

    def messages(self):
        moves = [move for sampler in self.everyone for move in sampler.queues()]
        return moves + [
            lambda queue=queue: queue.popleft()() for queue in self.on_their_way if queue
        ]

    def deliver_all(self):
        while moves := self.messages():
            self.chance.choice(moves)()

    def moves(self):
        """Returns all that could happen next, with nothing going wrong."""
        moves, last_moves = self.messages(), []
        for number, (_, writer) in enumerate(self.actors):
            if writer.credits and not writer.session.pending:
                (last_moves if number < self.slow else moves).append(partial(self.step, writer))
        behind = [each for each in self.ranks if len(each.got) < self.goal]
        moves += [each.next for each in behind if not each.is_waiting]
        moves += [] if behind else [self.update]
        for sampler in self.ranks:
            moves += [partial(sampler.connect, i) for i in sampler.rigs if i not in sampler.wires]
        return moves + [self.notice_a_break] * bool(self.unnoticed) or last_moves

    def run(self, updates, mishaps=0.0):
        goal = self.updates + updates
        for _ in range(3000 * updates):
            if self.updates == goal:
                return
            if self.chance.random() < mishaps:
                self.chance.choice([self.cut, self.cut, self.time_out, self.stop, self.cut_actor])()
            else:
                moves = self.moves()
                assert moves, "everyone waits for someone else"
                self.chance.choice(moves)()
        raise AssertionError("much is said, but the learner gets nowhere")

    # Mishaps

    def cut(self, sampler=None):
        for each in [sampler or self.chance.choice(self.ranks)]:
            for inbox in list(each.wires) if sampler else list(each.wires)[:1]:
                conversation = each.cut(inbox, is_noticed=False)
                self.unnoticed.append(partial(each.rigs[inbox].do, conversation.close, None))

    def notice_a_break(self):
        self.unnoticed.pop(self.chance.randrange(len(self.unnoticed)))()

    def time_out(self):
        if (sampler := self.chance.choice(self.ranks)).is_waiting:
            sampler.give_up()

    def stop(self):
        """Closes or kills the learner, and starts another."""
        for sampler in self.ranks:
            self.chance.choice([sampler.close, partial(self.cut, sampler)])()
        self.start_learner()

    def cut_actor(self):
        number = self.chance.randrange(len(self.actors))
        self.actors[number][1].lose_connection()
        self.connect_actor(number)

    # Accounts

    def close(self):
        for sampler in self.everyone:
            sampler.close()
        self.deliver_all()
        while self.unnoticed:
            self.notice_a_break()
        for rig in self.rigs:
            rig.wait(1000)

    def total(self, key, reason=None):
        values = [rig.status()[key] for rig in self.rigs]
        return sum(each.get(reason, 0) if reason else each for each in values)

    def check_accounts(self):
        self.close()
        served = [id for sampler in self.everyone for batch in sampler.got for id in batch]
        assert len(served) == len(set(served))
        sampled, lost = self.total("sampled_steps"), self.total("dropped_steps", "sampler_lost")
        assert sampled <= len(served) <= sampled + lost
        dropped = lost + self.total("dropped_steps", "stale")
        assert self.total("inserted_steps") == sampled + dropped + self.total("ready_steps")
        return lost


def of_paths(seed, **learner):
    chance = random.Random(seed)
    shards, ranks = chance.choice([(1, 1), (1, 1), (1, 2), (1, 3), (2, 1), (3, 1)])
    settings = {"max_lag": chance.choice([None, 0, 1, 3]), "capacity": chance.choice([64, 1000])}
    size = chance.choice([8, 16, None] if ranks == 1 else [8, 16])
    asked = {"prefetch": chance.choice([1, 2, 6]), "shards": shards, "ranks": ranks}
    print(settings, asked, size, learner)
    return World(
        chance, lambda: [PathTable("p", device="cpu", **settings)], {"p": size}, **asked, **learner
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_with_no_mishap_a_learner_never_waits_for_ever_and_no_batch_is_lost(seed):
    world = of_paths(seed, takes=1 + seed % 2)
    world.run(updates=12)
    assert world.check_accounts() == 0
    if world.ranks[0].merger.inboxes[0].opening.size:
        # A shard's share need not be a whole number of rows, and the rest of its last is dropped.
        rest = (LANES - 1) * len(world.rigs) * world.updates if len(world.rigs) > 1 else 0
        assert world.total("dropped_steps", "stale") <= rest


@pytest.mark.parametrize("seed", SEEDS)
def test_whatever_breaks_each_step_is_served_once_and_fresh_or_is_counted_as_dropped(seed):
    world = of_paths(seed, takes=1 + seed % 2, publishes=1 + seed % 3)
    world.run(updates=8, mishaps=0.02)
    stranger = world.new_sampler()
    for _ in range(3):
        stranger.next()
        world.run(updates=1)
    world.run(updates=3)
    world.check_accounts()


@pytest.mark.parametrize("seed", SEEDS)
def test_limited_windows_flow_through_groups_shards_and_mixes_whatever_breaks(seed):
    chance = random.Random(seed)
    shards, ranks = chance.choice([(1, 1), (1, 2), (2, 1), (3, 1)])
    limiter = {"min_size": chance.choice([1, 30]), "samples_per_insert": 2, "tolerance": 16}
    sizes = chance.choice([{"a": 8}, {"a": 6, "b": 2}])

    def tables():
        return [WindowTable("a", 100, device="cpu", **limiter), WindowTable("b", 100, device="cpu")]

    world = World(chance, tables, sizes, shards=shards, ranks=ranks, prefetch=chance.randint(1, 4))
    world.run(updates=25, mishaps=0.01 * (seed % 3))
    assert {len(batch) for sampler in world.everyone for batch in sampler.got} == {8}
    world.close()
    if seed % 3 == 0:
        drawn = sum(len(each.got) for each in world.everyone) * sizes["a"]
        assert drawn == world.total("sampled_steps")
        assert drawn <= 2 * (world.total("inserted_steps") - limiter["min_size"]) + 16
