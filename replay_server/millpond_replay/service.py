"""The gRPC methods. They run on the event loop, and hand all table work to the worker."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial, wraps
from itertools import starmap
from typing import Any, TypeAlias, TypeVar, cast
from urllib.parse import unquote

import numpy as np

from millpond_core import codec
from millpond_core.arrays import Array
from millpond_core.chunk import Chunk
from millpond_core.errors import ChunkError, MillpondError, ServerUnavailableError
from millpond_core.parsing import Received
from millpond_core.pieces import Joiner, split
from millpond_core.priorities import checked_update
from millpond_core.proto import replay_pb2 as pb
from millpond_core.proto.replay_pb2_grpc import ReplayServicer
from millpond_core.settings import MAIN
from millpond_core.wire import NAME_TAKEN
from millpond_replay.broker import Broker
from millpond_replay.calls import Context, Requests, abort, checked, converse, first_of
from millpond_replay.peers import SamplerOutbox, WriterOutbox
from millpond_replay.run import merge
from millpond_replay.sessions import Offer, Opening, SamplerSession, Want, WriterSession, on_failure
from millpond_replay.snapshots.taker import Taker
from millpond_replay.status import Monitor
from millpond_replay.store import Request
from millpond_replay.worker import Worker

F = TypeVar("F", bound=Callable[..., Awaitable[None]])
Post: TypeAlias = Callable[..., None]


def _stream(method: F) -> F:
    """Counts the call against max_streams."""

    @wraps(method)
    async def counted(self: "Service", request: Any, context: Context) -> None:
        self._streams += 1
        try:
            self._limits.check("max_streams", self._streams, "server")
            await method(self, request, context)
        except MillpondError as error:
            await abort(context, error)
        finally:
            self._streams -= 1

    return cast(F, counted)


class Service(ReplayServicer):
    def __init__(
        self, broker: Broker, worker: Worker, monitor: Monitor, taker: Taker, run: pb.Run
    ) -> None:
        self._broker, self._worker, self._monitor, self._taker = broker, worker, monitor, taker
        self._run, self._limits = run, broker.settings
        self._changed = asyncio.Event()  # of the run or a policy; replaced each time it is set
        self._publishers: dict[str, tuple[str, Context]] = {}  # each with its id
        self._streams = 0

    @_stream
    async def Write(self, requests: Requests, context: Context) -> None:
        broker, outbox = self._broker, WriterOutbox(self._limits)
        writer = WriterSession(outbox, _host(context.peer()))
        post = self._poster(writer, partial(broker.end_writer, writer))

        def handle(_: WriterSession, messages: list[tuple[pb.WriteRequest, Array]]) -> None:
            for message, payload in messages:
                if writer.gone:
                    return
                if message.HasField("chunk"):
                    broker.offer(writer, self._offer(message.chunk, payload))
                elif message.HasField("want_credit"):
                    want = message.want_credit
                    broker.want_credit(writer, Want(want.lanes, want.length, want.after_sequence))
                elif message.HasField("leave"):
                    broker.leave(writer, True)
                else:
                    raise MillpondError('after "open" come "chunk", "want_credit" or "leave"')

        async def read() -> None:
            said = (await first_of(requests)).open
            names = said.writer_id, said.name, list(said.tables), said.policy or MAIN
            past = said.resumes, said.answered, said.version, said.env_failures
            post(broker.open_writer, Opening(*names, *past))
            joiner: Joiner[pb.WriteRequest] = self._joiner("chunk")
            async for request in requests:
                if messages := [*filter(None, starmap(joiner.feed, checked(request)))]:
                    await outbox.admit(sum(each.HasField("chunk") for each, _ in messages))
                    post(handle, messages)
            post(broker.leave)

        await converse(context, outbox, read, partial(post, broker.end_writer))

    @_stream
    async def Sample(self, requests: Requests, context: Context) -> None:
        broker, outbox = self._broker, SamplerOutbox(self._limits)
        sampler = SamplerSession(outbox)
        post = self._poster(sampler, partial(broker.end_sampler, sampler))

        def handle(_: SamplerSession, bundle: list[Received]) -> None:
            for message, _data in checked(bundle):
                if message.HasField("take"):
                    take = message.take
                    timeout = take.timeout_seconds if take.HasField("timeout_seconds") else math.inf
                    broker.take(sampler, take.batch_id, timeout)
                elif message.HasField("used"):
                    broker.used(sampler, message.used.waited_seconds)
                elif message.HasField("update"):
                    broker.update(sampler, *_update(message.update))
                else:
                    raise MillpondError('after "open" a sampler sends "take", "used" or "update"')

        async def read() -> None:
            opening = (await first_of(requests)).open
            sampler.id, sampler.batches_sent = opening.sampler_id, opening.last_batch % 2**61
            sampler.prefetch = opening.prefetch or sampler.prefetch
            post(broker.open_sampler, opening.table, _request(opening))
            async for request in requests:
                post(handle, request)
            post(broker.end_sampler, None)

        await converse(context, outbox, read, partial(post, broker.end_sampler))

    @_stream
    async def TopPriorities(self, asked: pb.TopPrioritiesRequest, context: Context) -> None:
        outbox = SamplerOutbox(self._limits)

        def answer() -> None:
            with on_failure(outbox.end):
                request = Request(asked.count, None, [*asked.fields] or None)
                outbox.batch(1, self._broker.top(asked.table, request), "auto")
                outbox.end(None)

        async def ask() -> None:
            self._worker.post(answer)

        await converse(context, outbox, ask, outbox.end)

    @_stream
    async def Publish(self, requests: AsyncIterator[pb.PublishRequest], context: Context) -> None:
        def publish(name: str, head: pb.PublishRequest, payload: Array) -> int:
            origin = head.publisher_id and f"{head.publisher_id}/{head.sequence}"
            self._broker.learn_of(name, head.after_version)
            return self._broker.publish(name, payload.tobytes(), origin)

        joiner: Joiner[pb.PublishRequest] = self._joiner("policy")
        claimed = set()
        try:
            async for piece in requests:
                if (whole := joiner.feed(piece)) is None:
                    continue
                name, id = whole[0].name or MAIN, whole[0].publisher_id
                holder, call = self._publishers.get(name, (id, context))
                if call is not context and not (id and id == holder):
                    raise MillpondError(f'policy "{name}" {NAME_TAKEN}')
                if call is not context and name in claimed:
                    raise ServerUnavailableError("this publisher has connected again")
                self._publishers[name] = id, context
                claimed.add(name)
                version = await self._on_worker(partial(publish, name, *whole))
                self._announce()
                await context.write(pb.PublishResponse(version=version))
        finally:
            self._publishers = {n: c for n, c in self._publishers.items() if c[1] is not context}

    @_stream
    async def WatchPolicy(self, request: pb.WatchPolicyRequest, context: Context) -> None:
        name, sent = request.name or MAIN, request.after_version
        await self._on_worker(partial(self._broker.learn_of, name, sent))
        while True:
            changed, finished = self._changed, self._run.finished
            version, weights, _ = self._broker.policies.get(name, (0, b"", ""))
            if version > sent:
                sent = version
                for message in split(pb.WatchPolicyResponse(version=version), weights):
                    await context.write(message)
            if finished:
                return
            await changed.wait()

    async def UpdateRun(self, change: pb.Run, context: Context) -> pb.Run:
        try:
            merge(self._run, change)
        except MillpondError as error:
            await abort(context, error)
        if change.finished:
            await self._on_worker(self._broker.finish)
            self._run.finished = True
        self._announce()
        return self._run

    @_stream
    async def WatchRun(self, request: pb.WatchRunRequest, context: Context) -> None:
        while True:
            changed, state = self._changed, self._run.SerializeToString()
            await context.write(self._run)
            await changed.wait()
            while self._run.SerializeToString() == state:
                await self._changed.wait()

    async def ReserveSeeds(
        self, request: pb.ReserveSeedsRequest, context: Context
    ) -> pb.ReserveSeedsResponse:
        if request.at_least >= 2**61:
            await abort(context, MillpondError(f"{request.at_least} seeds cannot have been used"))
        reserve = partial(self._broker.ledger.reserve_seeds, request.count, request.at_least)
        return pb.ReserveSeedsResponse(first=await self._on_worker(reserve))

    async def TakeSnapshot(
        self, request: pb.TakeSnapshotRequest, context: Context
    ) -> pb.TakeSnapshotResponse:
        try:
            return pb.TakeSnapshotResponse(path=str(await asyncio.to_thread(self._taker.take)))
        except MillpondError as error:
            await abort(context, error)

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.Status:
        return self._monitor.totals() if request.brief else self._monitor.read()

    def _offer(self, head: pb.WriteRequest.Chunk, payload: Array) -> Offer:
        version = head.version if head.HasField("version") else None
        chunk: Chunk | ChunkError
        try:
            chunk = codec.decode_chunk(head.envelope, payload, version, self._limits)
        except ChunkError as refusal:
            chunk = refusal
        return Offer(head.sequence, chunk, head.in_doubt)

    def _joiner(self, noun: str) -> Joiner[Any]:
        return Joiner(
            lambda size: self._limits.check("max_message_bytes", size, noun), writable=False
        )

    async def _on_worker(self, job: Callable[[], Any]) -> Any:
        return await asyncio.wrap_future(self._worker.call(job))

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _poster(
        self, session: WriterSession | SamplerSession, end: Callable[[Exception], None]
    ) -> Post:
        """A function that queues `job(session, *args)`, to be run unless the session has ended."""

        def run(job: Callable[..., None], *args: object) -> None:
            if not session.gone:
                with on_failure(end):
                    job(session, *args)

        return lambda *call: self._worker.post(partial(run, *call))


def _update(sent: pb.SampleRequest.Update) -> tuple[Array, Array]:
    keys, priorities = sent.keys, sent.priorities
    if len(keys) % 8 or len(priorities) % 4:
        raise MillpondError("an update is whole int64 keys and float32 priorities")
    return checked_update(np.frombuffer(keys, "<i8"), np.frombuffer(priorities, "<f4"))


def _request(opening: pb.SampleRequest.Open) -> Request:
    return Request(
        opening.size if opening.HasField("size") else None,
        opening.length if opening.HasField("length") else None,
        [*opening.fields] or None,
        dict(opening.shares.by_source) if opening.HasField("shares") else None,
        opening.beta if opening.HasField("beta") else None,
    )


def _host(peer: str) -> str:
    """Of a peer as gRPC names it: "ipv4:10.0.0.1:5555", or "ipv6:%5B::1%5D:5555"."""
    return unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
