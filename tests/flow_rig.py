"""A server's flow control with a fake clock, and with clients that have no sockets."""

import itertools
import math
from collections import deque

from millpond import PathTable
from millpond_core.data.chunk import Chunk
from millpond_replay.flow.broker import Broker
from millpond_replay.flow.sessions import CreditRequest, Offer, SamplerOpening, WriterOpening
from millpond_replay.run.ledger import Ledger
from millpond_replay.run.policies import PublishCall
from millpond_replay.run.run import Run
from millpond_replay.settings import ServerSettings
from millpond_replay.tables.store import Request
from support import store_of


class Rig:
    """Has one table, "paths", or the tables given. It pumps after each call, as a server does."""

    def __init__(self, *tables, server=None, **settings):
        self.now = 0.0
        self.tables = tables or [PathTable("paths", device="cpu", **settings)]
        self.broker = Broker(
            [store_of(table) for table in self.tables],
            Run(Ledger(None)),
            ServerSettings(**server or {}),
            clock=lambda: self.now,
        )
        self._publisher = PublishCall()
        self._ids = map(str, itertools.count())

    def do(self, call, *arguments):
        result = call(*arguments)
        self.broker.pump()
        return result

    def wait(self, seconds):
        self.now += seconds
        self.broker.pump()

    def publish(self):
        return self.do(self.broker.run.policies.publish, self._publisher, "main", b"weights")

    def status(self, table=None):
        return self.broker.feeds[table or self.tables[0].name].status()

    def writer(self, id=None, **opening):
        """A writer to every table."""
        names = [table.name for table in self.tables]
        return FakeWriter(self, WriterOpening(id or next(self._ids), names, **opening))

    def sampler(self, size, table=None, id="", prefetch=2, shares_memory=False, **request):
        table = table or self.tables[0].name
        opening = SamplerOpening(table, Request(size, **request), id, 0, prefetch)
        return FakeSampler(self, opening._replace(shares_memory=shares_memory))


class FakeWriter:
    """Keeps what the server says to it: `answers`, `credits`, and how its call `ended`."""

    def __init__(self, rig, opening):
        self.answers, self.credits, self.ended = [], [], []
        self.notices, self.run_finished = [], False
        self._rig, self._writers = rig, rig.broker.writers
        self.session = rig.do(self._writers.open, self, opening)
        self.sequence = self.session.record.last_stored

    def ask(self, lanes, length):
        """Asks for credit, and returns the steps of each lane that it is granted at once."""
        before = len(self.credits)
        request = CreditRequest(lanes, length, after_sequence=self.sequence)
        self._rig.do(self._writers.ask_for_credit, self.session, request)
        return self.credits[-1][0] if len(self.credits) > before else 0

    def write(self, columns, version=None, sequence=None, in_doubt=False):
        self.sequence = sequence or self.sequence + 1
        offer = Offer(self.sequence, Chunk.of(columns, version=version), in_doubt)
        self._rig.do(self._writers.offer, self.session, offer)

    def leave(self):
        self._rig.do(self._writers.leave, self.session, True)

    def lose_connection(self):
        self._rig.do(self._writers.end, self.session, None)

    def acknowledge(self, sequence, chunks):
        self.answers += range(sequence - chunks + 1, sequence + 1)

    def refuse(self, refusal):
        self.answers.append(refusal)

    def credit(self, length, version, weights):
        self.credits.append((length, version, weights))

    def notice(self, text):
        self.notices.append(text)

    def finished(self):
        self.run_finished = True

    def end(self, error):
        self.ended.append(error)


class FakeSampler:
    """Holds batches as lists of their steps' ids. `got` has those that became its own."""

    def __init__(self, rig, opening):
        self.held, self.got, self.said, self.ended = deque(), [], [], []
        self.has_stalled = False
        self._rig, self._samplers = rig, rig.broker.samplers
        self.session = rig.do(self._samplers.open, self, opening)

    @property
    def prefetched(self):
        return [ids for _, ids in self.held]

    @property
    def is_waiting(self):
        return self.session.take is not None

    def take(self, timeout=math.inf):
        """Sends one take of its oldest batch."""
        oldest = self.held[0][0] if self.held else 0
        self._rig.do(self._samplers.take, self.session, oldest, timeout)

    def next(self):
        """Takes as the client does. Returns the batch, or None if the take is left waiting."""
        before = len(self.got)
        while len(self.got) == before and not (self.is_waiting or self.ended):
            self.take()
        return self.got[-1] if len(self.got) > before else None

    def use(self):
        self.got.append(self.held.popleft()[1])
        self._rig.do(self._samplers.used, self.session, 0.0)

    def close(self):
        self._rig.do(self._samplers.end, self.session, None)

    def has_room(self, most_batches):
        return not self.has_stalled

    def batch(self, batch_id, batch, compress):
        ids = batch.columns["id",][batch.info["mask",]]
        self.held.append((batch_id, ids.tolist()))

    def uses_on_their_way(self):
        return 0

    def recall(self):
        self.held.clear()
        self.said.append("recall")

    def taken(self):
        self.got.append(self.held.popleft()[1])

    def granted(self, batch_id, turn=0):
        self.said.append(f"granted {batch_id}")

    def again(self):
        self.said.append("again")

    def starved(self, reason):
        self.said.append(reason)

    def end(self, error):
        self.ended.append(error)
