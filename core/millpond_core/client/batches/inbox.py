"""The client's side of one Sample stream: the batches that it holds, and what it has said."""

import json
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from millpond_core.data.arrays import Array
from millpond_core.proto import replay_pb2 as pb
from millpond_core.wire.messages import SAMPLE_PROTOCOL, check_protocol


class Arrival(NamedTuple):
    """A batch as it was decoded, and on the host the version of each of its steps."""

    batch: Any
    versions: Array | None = None


class _Held(NamedTuple):
    arrival: Arrival
    oldest_version: int | None


class Inbox:
    """Speaks the protocol that replay.proto describes, over as many calls as it takes.

    Args:
        opening: What it asks of the table.
        send: Sends a message on the present call.
        published: Gives the newest version of a policy that this client has published, or 0.

    Attributes:
        used: The number of the last batch that was used.
        is_open: Whether the server has answered the present call.
        rewinds: How often it has forgotten the batches after `used`, by a rewind or a new call.
        opened: The server's last answer to `open`.
        settings: The table's settings, which that answer has.
        stock: What a shard has to give. It is None while that is not known.
        reason: What the table was waiting for when this sampler last gave up, once it has said.
        status: The server's newest status, if the sampler follows it.
    """

    def __init__(
        self,
        opening: pb.SampleRequest.Open,
        send: Callable[[pb.SampleRequest], None],
        published: Callable[[str], int],
    ) -> None:
        self.opening = pb.SampleRequest.Open(protocol=SAMPLE_PROTOCOL, sampler_id=str(uuid.uuid4()))
        self.opening.MergeFrom(opening)
        self.used = 0
        self.is_open = False
        self.rewinds = 0
        self.opened: pb.SampleResponse.Opened | None = None
        self.settings: dict[str, Any] = {}
        self.stock: pb.SampleResponse.Stock | None = None
        self.reason: str | None = None
        self.status: pb.Status | None = None
        self._send = send
        self._published = published
        self._held: dict[int, _Held] = {}
        self._unconfirmed_rewinds = 0
        self._version = 0
        self._is_wanting = False
        self._follows_status = False

    @property
    def published(self) -> int:
        """The newest version of the table's policy that this client has published, or 0."""
        return self._published(self.settings["policy"]) if "policy" in self.settings else 0

    # What the sampler does

    def has_next(self) -> bool:
        """Says whether the next batch is here. One that has gone stale is given back."""
        held = self._held.get(self.used + 1)
        if held and self._is_stale(held):
            self.rewind()
            return False
        return held is not None

    def use(self, waited: float) -> Arrival | None:
        """Acknowledges the next batch, and returns it. A shard's empty part gives None."""
        self.used += 1
        self._is_wanting = False
        self.say(ack={"batch": self.used, "waited_seconds": waited})
        held = self._held.pop(self.used, None)
        return held.arrival if held else None

    def want(self) -> None:
        """Says that the sampler waits for the next batch, unless it has said so."""
        if self.is_open and not self._is_wanting:
            self._is_wanting = True
            self.say(want={"batch": self.used + 1})

    def give_up(self) -> None:
        """Says that the sampler waits no longer. The server answers with a batch or a `reason`."""
        self._is_wanting = False
        self.reason = None
        self.say(want={"batch": self.used + 1, "gives_up": True})

    def rewind(self) -> None:
        """Gives back the batches that have not been used."""
        self._forget_batches()
        if self.is_open:
            self._unconfirmed_rewinds += 1
            self.say(rewind={"batch": self.used})

    def leave(self) -> None:
        self._forget_batches()
        self._send(pb.SampleRequest(leave={"batch": self.used}))
        self.is_open = False

    def follow_status(self) -> None:
        if not self._follows_status:
            self._follows_status = True
            self.say(follow_status={})

    def say(self, **message: Any) -> None:
        """Sends a `SampleRequest` that has these fields, if a call is open."""
        if self.is_open:
            published = self.published if self.settings.get("max_lag") is not None else 0
            self._send(pb.SampleRequest(**message, published=published))

    # What the stream does

    def connect(self) -> None:
        """Begins a call."""
        self.disconnect()
        self._forget_batches()
        self._unconfirmed_rewinds = self._version = 0
        self.opening.call += 1
        if self.opened:
            self.opening.used_through = self.used
        self._send(pb.SampleRequest(open=self.opening))

    def disconnect(self) -> None:
        """Notes that the call has broken. Its batches may be used until the next one begins."""
        self.is_open = self._is_wanting = False

    def receive(self, message: pb.SampleResponse, arrival: Arrival | None) -> None:
        match message.WhichOneof("kind"):
            case "opened":
                self._on_opened(message.opened)
            case "batch" if arrival and not self._unconfirmed_rewinds:
                head = message.batch
                oldest = head.oldest_version if head.HasField("oldest_version") else None
                self._held[head.number] = _Held(arrival, oldest)
            case "stock" if not self._unconfirmed_rewinds:
                self.stock = message.stock
            case "version":
                self._version = message.version.version
                if any(map(self._is_stale, self._held.values())):
                    self.rewind()
            case "waiting":
                self.reason = message.waiting.reason
            case "rewind_wanted":
                self.rewind()
            case "rewound":
                self._unconfirmed_rewinds -= 1
            case "status":
                self._on_status(message.status)

    def _on_opened(self, opened: pb.SampleResponse.Opened) -> None:
        check_protocol(client=SAMPLE_PROTOCOL, server=opened.protocol)
        self.opened = opened
        self.settings = json.loads(opened.table.settings)
        self.used = opened.used_through
        self.is_open = True
        if self._follows_status:
            self.say(follow_status={})

    def _on_status(self, status: pb.Status) -> None:
        for name, table in self.status.tables.items() if self.status else ():
            if name in status.tables and not status.tables[name].bottleneck:
                status.tables[name].bottleneck = table.bottleneck  # It comes only once a second.
        self.status = status

    def _is_stale(self, held: _Held) -> bool:
        if held.oldest_version is None:
            return False
        lag = max(self._version, self.published) - held.oldest_version
        return bool(lag > self.settings["max_lag"])

    def _forget_batches(self) -> None:
        self._held.clear()
        self.stock = None
        self.rewinds += 1
