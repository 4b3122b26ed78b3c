"""A server's flow control with a fake clock, and with clients that have no sockets."""

import itertools
from collections import deque
from functools import partial

import numpy as np

from millpond import PathTable
from millpond_core.client.batches.inbox import Arrival, Inbox
from millpond_core.client.batches.merger import Merger
from millpond_core.client.batches.sources import ShardedSource, Source
from millpond_core.data.chunk import Chunk
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.shard import Shard
from millpond_core.wire import codec
from millpond_replay.flow.broker import Broker
from millpond_replay.flow.sample_conversation import SampleConversation
from millpond_replay.flow.sessions import CreditRequest, Offer, WriterOpening
from millpond_replay.run.ledger import Ledger
from millpond_replay.run.policies import PublishCall
from millpond_replay.run.run import Run
from millpond_replay.settings import ServerSettings
from support import store_of


class Rig:
    """Has one table, "paths", or the tables given. It pumps after each call, as a server does."""

    def __init__(self, *tables, server=None, shard=None, **settings):
        self.now = 0.0
        self.tables = tables or [PathTable("paths", device="cpu", **settings)]
        self.broker = Broker(
            [store_of(table) for table in self.tables],
            Run(Ledger(None)),
            ServerSettings(**server or {}),
            clock=lambda: self.now,
        )
        for feed in self.broker.feeds.draws.values():
            feed.store.become(Shard.parse(shard))
        self.samplers = []
        self._publisher = PublishCall()
        self._ids = map(str, itertools.count())

    def do(self, call, *arguments):
        result = call(*arguments)
        self.wait(0)
        return result

    def wait(self, seconds):
        self.now += seconds
        self.broker.pump()
        for sampler in self.samplers:
            sampler.settle()

    def publish(self):
        return self.do(self.broker.run.policies.publish, self._publisher, "main", b"weights")

    def status(self, table=None):
        return self.broker.feeds[table or self.tables[0].name].status()

    def writer(self, id=None, **opening):
        """A writer to every table."""
        names = [table.name for table in self.tables]
        return FakeWriter(self, WriterOpening(id or next(self._ids), names, **opening))

    def sampler(self, size, table=None, **opening):
        """A sampler whose messages arrive at once."""
        return FakeSampler([self], {table or self.tables[0].name: size}, **opening)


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


class Wire:
    """One Sample call. Its messages wait, in order, until they are delivered or the call is cut."""

    shares_memory = is_backed_up = has_stalled = False

    def __init__(self, rig):
        self.up, self.down = deque(), deque()
        self.conversation = SampleConversation(rig.broker, self, read_status=None)

    def send(self, message, payload=None):
        self.down.append((message, None))

    def send_batch(self, message, payload):
        data = np.frombuffer(payload.copy(), np.uint8)
        batch = codec.decode_batch(message.batch.envelope, data)
        self.down.append((message, Arrival(batch)))

    def has_room(self, most_batches):
        return not self.has_stalled

    def end(self, error):
        self.down.append((None, error))


class FakeSampler:
    """The client's own merger, on wires to the servers' own conversations.

    `got` has the ids of each batch's steps, `said` what the servers have said besides batches, and
    `ended` how its calls ended. Set `published` if its client publishes. Unless it is `prompt`, a
    message arrives only when it is delivered.
    """

    def __init__(self, rigs, sizes, prompt=True, prefetch=2, **opening):
        self.got, self.said, self.ended = [], [], []
        self.published, self.is_waiting, self.is_prompt = 0, False, prompt
        self.rigs, self.wires, sources = {}, {}, {}
        for place, (table, size) in enumerate(sizes.items()):
            asked = {"table": table, "size": size, "prefetch": prefetch, "in_parts": len(rigs) > 1}
            inboxes = [self._inbox(rig, pb.SampleRequest.Open(**asked, **opening)) for rig in rigs]
            sources[place] = (ShardedSource if len(rigs) > 1 else Source)(inboxes)
        self.merger = Merger(sources)
        for inbox in self.merger.inboxes:
            self.connect(inbox)
        self.merger.begin()
        self.settle()

    def _inbox(self, rig, opening):
        def send(message):
            if inbox in self.wires:
                self.wires[inbox].up.append(message)

        inbox = Inbox(opening, send, lambda policy: self.published)
        self.rigs[inbox] = rig
        if self not in rig.samplers:
            rig.samplers.append(self)
        return inbox

    @property
    def prefetched(self):
        held = [each for inbox in self.merger.inboxes for each in inbox._held.values()]
        return [ids_of(each.arrival.batch) for each in held]

    def next(self):
        """Returns the next batch, or None if it is left waiting for it."""
        before = len(self.got)
        self.is_waiting = True
        if not self._take():
            self.merger.want()
        self.settle()
        return self.got[-1] if len(self.got) > before else None

    def give_up(self):
        self.is_waiting = False
        self.merger.give_up()
        self.settle()

    def close(self):
        self.is_waiting = False
        for inbox in self.merger.inboxes:
            inbox.leave()
        self.settle()

    def connect(self, inbox=None):
        inbox = inbox or self.merger.inboxes[0]
        self.wires[inbox] = Wire(self.rigs[inbox])
        inbox.connect()
        self.settle()

    def cut(self, inbox=None, is_noticed=True):
        """Breaks a call, and loses the messages on their way. Returns the server's end of it."""
        inbox = inbox or self.merger.inboxes[0]
        conversation = self.wires.pop(inbox).conversation
        inbox.disconnect()
        self.merger.update()
        if is_noticed:
            self.rigs[inbox].do(conversation.close, None)
        return conversation

    def queues(self):
        """Returns a function for each message that could arrive next."""
        ways = ((self._deliver_up, "up"), (self._deliver_down, "down"))
        return [
            partial(deliver, inbox)
            for inbox, wire in self.wires.items()
            for deliver, way in ways
            if getattr(wire, way)
        ]

    def settle(self):
        if self.is_prompt:
            self.is_prompt = False  # A delivery pumps, which comes back here.
            while queues := self.queues():
                queues[0]()
            self.is_prompt = True

    def _deliver_up(self, inbox):
        wire = self.wires[inbox]
        self.rigs[inbox].do(wire.conversation.receive, [(wire.up.popleft(), None)])

    def _deliver_down(self, inbox):
        message, arrival = self.wires[inbox].down.popleft()
        if message is None:
            self.ended.append(arrival)
            del self.wires[inbox]
            self.is_waiting = False
            return
        if message.WhichOneof("kind") in ("waiting", "rewind_wanted"):
            self.said.append(message.waiting.reason or "rewind")
        self.merger.receive(inbox, message, arrival)
        self._take()

    def _take(self):
        if not (self.is_waiting and (parts := self.merger.take())):
            return False
        self.is_waiting = False
        self.got.append([id for each in parts.values() for id in ids_of(each.batch)])
        self.on_use(self.got[-1])
        return True

    def on_use(self, ids):
        """A test may replace this, to look at a batch in the moment of its use."""


def ids_of(batch):
    return batch.columns["id",][batch.info["mask",]].tolist()
