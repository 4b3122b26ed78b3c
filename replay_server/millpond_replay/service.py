"""The gRPC methods. They run on the event loop, and hand all table work to the worker."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, NoReturn, TypeAlias
from urllib.parse import unquote

import grpc
import numpy as np

from millpond_core import codec
from millpond_core.arrays import Array
from millpond_core.chunk import Chunk
from millpond_core.errors import ChunkError, MillpondError
from millpond_core.pieces import Joiner, split
from millpond_core.priorities import checked_update
from millpond_core.proto import replay_pb2 as pb
from millpond_core.proto.replay_pb2_grpc import ReplayServicer
from millpond_core.settings import MAIN
from millpond_replay.broker import Broker
from millpond_replay.peers import Outbox, SamplerOutbox, WriterOutbox
from millpond_replay.sessions import SamplerSession, Want, WriterSession, on_failure
from millpond_replay.status import Monitor
from millpond_replay.store import Request
from millpond_replay.worker import Worker

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Post: TypeAlias = Callable[..., None]

UNANSWERED_CHUNKS = 4
"""Past this many a writer's stream is not read, which is what holds the writer back."""


class Service(ReplayServicer):
    def __init__(self, broker: Broker, worker: Worker, monitor: Monitor) -> None:
        self._broker, self._worker, self._monitor = broker, worker, monitor
        self._run = pb.Run()
        self._changed = asyncio.Event()  # of the run or a policy; replaced each time it is set
        self._publishers: dict[str, Context] = {}
        self._seeds_reserved = 0

    async def Write(self, requests: AsyncIterator[pb.WriteRequest], context: Context) -> None:
        broker, outbox = self._broker, WriterOutbox()
        writer = WriterSession(outbox, _host(context.peer()))
        post = self._poster(writer, partial(broker.end_writer, writer))
        window = asyncio.Semaphore(UNANSWERED_CHUNKS)

        def offer(_: WriterSession, head: pb.WriteRequest.Chunk, payload: Array) -> None:
            version = head.version if head.HasField("version") else None
            chunk: Chunk | ChunkError
            try:
                chunk = codec.decode_chunk(head.envelope, payload, version)
            except ChunkError as refusal:
                chunk = refusal
            broker.offer(writer, head.sequence, chunk)

        async def read() -> None:
            opening = (await _first(requests)).open
            tables, policy = list(opening.tables), opening.policy or MAIN
            post(broker.open_writer, opening.writer_id, opening.name, tables, policy)
            joiner: Joiner[pb.WriteRequest] = Joiner()
            async for piece in requests:
                if (whole := joiner.feed(piece)) is None:
                    continue
                message, payload = whole
                if message.HasField("chunk"):
                    await window.acquire()
                    post(offer, message.chunk, payload)
                elif message.HasField("want_credit"):
                    want = message.want_credit
                    post(broker.want_credit, Want(want.lanes, want.length, want.after_sequence))
                else:
                    raise MillpondError('after "open" a writer sends "chunk" or "want_credit"')
            post(broker.leave)

        def sent(message: pb.WriteResponse) -> None:
            if message.WhichOneof("kind") in ("ack", "refusal"):
                window.release()

        await _converse(context, outbox, read, partial(post, broker.end_writer), sent)

    async def Sample(self, requests: AsyncIterator[pb.SampleRequest], context: Context) -> None:
        broker, outbox = self._broker, SamplerOutbox()
        sampler = SamplerSession(outbox)
        post = self._poster(sampler, partial(broker.end_sampler, sampler))

        def update(_: SamplerSession, sent: pb.SampleRequest.Update) -> None:
            keys, priorities = sent.keys, sent.priorities
            if len(keys) % 8 or len(priorities) % 4:
                raise MillpondError("an update is whole int64 keys and float32 priorities")
            arrays = np.frombuffer(keys, "<i8"), np.frombuffer(priorities, "<f4")
            broker.update(sampler, *checked_update(*arrays))

        async def read() -> None:
            opening = (await _first(requests)).open
            post(broker.open_sampler, opening.table, _request(opening))
            async for message in requests:
                if message.HasField("take"):
                    take = message.take
                    timeout = take.timeout_seconds if take.HasField("timeout_seconds") else math.inf
                    post(broker.take, take.batch_id, timeout)
                elif message.HasField("used"):
                    post(broker.used)
                elif message.HasField("update"):
                    post(update, message.update)
                else:
                    raise MillpondError('after "open" a sampler sends "take", "used" or "update"')
            post(broker.end_sampler, None)

        await _converse(context, outbox, read, partial(post, broker.end_sampler))

    async def TopPriorities(self, asked: pb.TopPrioritiesRequest, context: Context) -> None:
        outbox = SamplerOutbox()

        def answer() -> None:
            with on_failure(outbox.end):
                request = Request(asked.count, None, [*asked.fields] or None)
                outbox.batch(1, self._broker.top(asked.table, request))
                outbox.end(None)

        async def ask() -> None:
            self._worker.post(answer)

        await _converse(context, outbox, ask, outbox.end)

    async def Publish(self, requests: AsyncIterator[pb.PublishRequest], context: Context) -> None:
        def publish(name: str, payload: Array) -> int:
            return self._broker.publish(name, payload.tobytes())

        joiner: Joiner[pb.PublishRequest] = Joiner()
        try:
            async for piece in requests:
                if (whole := joiner.feed(piece)) is None:
                    continue
                name = whole[0].name or MAIN
                if self._publishers.setdefault(name, context) is not context:
                    raise MillpondError(
                        f'policy "{name}" has another publisher, which is still live'
                    )
                job = self._worker.call(partial(publish, name, whole[1]))
                version = await asyncio.wrap_future(job)
                self._announce()
                await context.write(pb.PublishResponse(version=version))
        except MillpondError as error:
            await _abort(context, error)
        finally:
            self._publishers = {n: c for n, c in self._publishers.items() if c is not context}

    async def WatchPolicy(self, request: pb.WatchPolicyRequest, context: Context) -> None:
        sent = 0
        while True:
            changed, finished = self._changed, self._run.finished
            version, weights = self._broker.policies.get(request.name or MAIN, (0, b""))
            if version > sent:
                sent = version
                for message in split(pb.WatchPolicyResponse(version=version), weights):
                    await context.write(message)
            if finished:
                return
            await changed.wait()

    async def UpdateRun(self, change: pb.Run, context: Context) -> pb.Run:
        if change.HasField("environment") and self._run.HasField("environment"):
            for part in ("id", "version", "config_hash"):
                ours, theirs = (getattr(run.environment, part) for run in (self._run, change))
                if ours != theirs:
                    clash = f"this environment has {part} {theirs!r}, but the run's has {ours!r}"
                    await _abort(context, MillpondError(clash))
            change.ClearField("environment")
        clashes = {
            "settings": "this server already has a run with other settings",
            "spaces": "this actor's observation or action space is not that of the run",
        }
        for part, clash in clashes.items():
            ours, theirs = getattr(self._run, part), getattr(change, part)
            if ours and theirs and ours != theirs:
                await _abort(context, MillpondError(clash))
        if change.finished:
            await asyncio.wrap_future(self._worker.call(self._broker.finish))
        self._run.MergeFrom(change)
        self._announce()
        return self._run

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
        first = self._seeds_reserved
        self._seeds_reserved += request.count
        return pb.ReserveSeedsResponse(first=first)

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.Status:
        return self._monitor.totals() if request.brief else self._monitor.read()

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


async def _first(requests: AsyncIterator[Any]) -> Any:
    async for message in requests:
        if message.HasField("open"):
            return message
        break
    raise MillpondError('the first message of a stream must be "open"')


async def _converse(
    context: Context,
    outbox: Outbox,
    read: Callable[[], Awaitable[None]],
    end: Callable[[Exception | None], None],
    sent: Callable[[Any], None] = lambda message: None,
) -> None:
    """Reads in a task of its own, and writes from this one: concurrent writes fail."""

    async def read_to_the_end() -> None:
        with on_failure(end):
            await read()

    reader = asyncio.create_task(read_to_the_end())
    try:
        while (item := await outbox.queue.get()) is not None:
            if isinstance(item, Exception):
                await _abort(context, item)
            for message in item:
                await context.write(message)
                sent(message)
    except (asyncio.InvalidStateError, grpc.aio.InternalError):
        pass  # the client has gone
    finally:
        reader.cancel()
        end(None)


async def _abort(context: Context, error: Exception) -> NoReturn:
    # Details travel as a header, and gRPC drops headers of more than a few kilobytes.
    if isinstance(error, MillpondError):
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:2000])
    await context.abort(grpc.StatusCode.INTERNAL, f"the replay server failed: {error!r}"[:2000])
