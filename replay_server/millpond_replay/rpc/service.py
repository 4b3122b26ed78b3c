"""The gRPC methods. They run on the event loop, and hand all other work to the table thread."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar, cast
from urllib.parse import unquote

from millpond_core.errors import MillpondError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.settings import MAIN
from millpond_core.wire import transport
from millpond_core.wire.fast_protobuf import Received
from millpond_core.wire.messages import run_from_message, run_to_message
from millpond_replay.flow import table_requests
from millpond_replay.flow.broker import Broker
from millpond_replay.flow.conversations import (
    Conversation,
    PublishConversation,
    WriteConversation,
)
from millpond_replay.flow.sample_conversation import SampleConversation
from millpond_replay.flow.table_thread import TableThread
from millpond_replay.monitor.status import Monitor
from millpond_replay.rpc import links
from millpond_replay.rpc.budget import Account, Budgets
from millpond_replay.rpc.calls import (
    STALL_SECONDS,
    Context,
    LoopOutbox,
    Requests,
    abort,
    converse,
    opening_of,
    unless_stalled,
)
from millpond_replay.rpc.intake import Intake

F = TypeVar("F", bound=Callable[..., Awaitable[Any]])
T = TypeVar("T")


def _method(method: F) -> F:
    """Ends the call with any refusal that the method raises."""

    @wraps(method)
    async def refusing(self: "Service", request: Any, context: Context) -> Any:
        try:
            return await method(self, request, context)
        except MillpondError as error:
            await abort(context, error)

    return cast(F, refusing)


def _streaming_method(method: F) -> F:
    """Does what `_method` does, and counts the call against max_streams."""

    @wraps(method)
    async def counted(self: "Service", request: Any, context: Context) -> None:
        self._open_streams += 1
        try:
            self._limits.check("max_streams", self._open_streams, "server")
            await method(self, request, context)
        finally:
            self._open_streams -= 1

    return cast(F, _method(counted))


class Service:
    """The service `millpond.v1.Replay`. replay.proto says what each method does."""

    def __init__(
        self,
        broker: Broker,
        table_thread: TableThread,
        monitor: Monitor,
        budgets: Budgets,
        take_snapshot: Callable[[], Path],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._broker = broker
        self._run = broker.run
        self._limits = broker.settings
        self._table_thread = table_thread
        self._monitor = monitor
        self._budgets = budgets
        self._take_snapshot = take_snapshot
        self._links = links.SharedMemoryLinks(table_thread)
        self._open_streams = 0
        self._tickets = itertools.count()
        self._run_changed = asyncio.Event()  # It is replaced each time that it is set.

        def wake_from_the_table_thread() -> None:
            loop.call_soon_threadsafe(self._wake_watchers)

        self._run.subscribe(wake_from_the_table_thread)

    @_streaming_method
    async def Write(self, requests: Requests, context: Context) -> None:
        first = await opening_of(requests)
        account = Account(self._budgets.chunks(first[0][0].open.tables))
        begin = partial(WriteConversation, self._broker, host=_host_of(context.peer()))
        await self._converse(context, first, requests, begin, account, self._assembler("chunk"))

    @_streaming_method
    async def Sample(self, requests: Requests, context: Context) -> None:
        first = await opening_of(requests)
        account = Account(self._budgets.batches, on_room=self._table_thread.wake)
        begin = partial(SampleConversation, self._broker, read_status=self._monitor.for_a_sampler)
        await self._converse(context, first, requests, begin, account, None)

    @_streaming_method
    async def TopPriorities(self, request: pb.TopPrioritiesRequest, context: Context) -> None:
        with Account(self._budgets.batches) as account:
            await account.wait_for_room()
            listing = table_requests.top_priorities
            head, payload = await self._on_table_thread(listing, self._broker.feeds, request)
            account.charge(len(payload))
            for message in transport.frame(head, payload):
                async with asyncio.timeout(STALL_SECONDS):
                    await context.write(message)

    @_streaming_method
    async def ReadEpisodes(self, request: pb.ReadEpisodesRequest, context: Context) -> None:
        pieces = await self._on_table_thread(table_requests.episodes, self._broker.feeds, request)
        # A call holds one piece of a few megabytes, for as long as its reader takes.
        while piece := await self._on_table_thread(lambda: next(pieces, None)):
            for message in transport.frame(*piece):
                await context.write(message)

    @_method
    async def UpdateFields(
        self, requests: AsyncIterator[pb.UpdateFieldsRequest], context: Context
    ) -> pb.UpdateFieldsResponse:
        assembler = self._assembler("update")
        # Like a policy, an update comes from a learner, and must not wait behind chunks.
        with Account(self._budgets.policies) as account:
            async for message in unless_stalled(requests, assembler):
                if not assembler.is_midway:
                    await account.wait_for_room()
                    account.charge(message.piece.payload_size)
                if whole := assembler.feed(message):
                    update = table_requests.update_fields
                    return await self._on_table_thread(update, self._broker.feeds, *whole)
        raise MillpondError("the update ended before its payload was whole")

    @_method
    async def ClearTable(self, request: pb.TableRequest, context: Context) -> pb.ClearTableResponse:
        await self._on_table_thread(self._broker.feeds[request.table].clear)
        return pb.ClearTableResponse()

    @_method
    async def DescribeTable(
        self, request: pb.TableRequest, context: Context
    ) -> pb.TableDescription:
        return table_requests.describe(self._broker.feeds, request)

    @_streaming_method
    async def Publish(self, requests: AsyncIterator[pb.PublishRequest], context: Context) -> None:
        bundles: Requests = ([(each, None)] async for each in requests)
        if first := await anext(bundles, None):
            account = Account(self._budgets.policies)
            begin = partial(PublishConversation, self._broker)
            await self._converse(context, first, bundles, begin, account, self._assembler("policy"))

    @_streaming_method
    async def WatchPolicy(self, request: pb.WatchPolicyRequest, context: Context) -> None:
        name = request.name or MAIN
        sent = request.after_version
        await self._on_table_thread(self._run.policies.learn_of, name, sent)
        while True:
            # These two are read before the policy, so that no version can be missed.
            changed = self._run_changed
            finished = self._run.info.finished
            policy = self._run.policies.get(name)
            if policy and policy.version > sent:
                sent = policy.version
                for message in transport.frame(
                    pb.WatchPolicyResponse(version=sent), policy.weights
                ):
                    await context.write(message)
            if finished:
                return
            await changed.wait()

    @_method
    async def UpdateRun(self, change: pb.Run, context: Context) -> pb.Run:
        run = await self._on_table_thread(self._run.update, run_from_message(change))
        return run_to_message(run)

    @_streaming_method
    async def WatchRun(self, request: pb.WatchRunRequest, context: Context) -> None:
        sent = None
        while True:
            changed = self._run_changed
            run = self._run.info_for_joining
            if run != sent:
                sent = run
                await context.write(run_to_message(run))
            await changed.wait()

    @_method
    async def ReserveSeeds(
        self, request: pb.ReserveSeedsRequest, context: Context
    ) -> pb.ReserveSeedsResponse:
        reserve = self._run.reserve_seeds
        first = await self._on_table_thread(reserve, request.count, request.at_least)
        return pb.ReserveSeedsResponse(first=first)

    @_method
    async def TakeSnapshot(
        self, request: pb.TakeSnapshotRequest, context: Context
    ) -> pb.TakeSnapshotResponse:
        return pb.TakeSnapshotResponse(path=str(await asyncio.to_thread(self._take_snapshot)))

    @_method
    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.Status:
        status = self._monitor.totals() if request.brief else self._monitor.read()
        if request.take_ticket:
            status.ticket = next(self._tickets)
        if request.with_episodes:
            status.recent_episodes.CopyFrom(self._monitor.recent_episodes())
        return status

    async def _converse(
        self,
        context: Context,
        first: list[Received],
        requests: Requests,
        begin: Callable[[LoopOutbox], Conversation],
        account: Account,
        assembler: transport.Assembler | None,
    ) -> None:
        """Runs a call that streams both ways. Only one whose requests have payloads assembles."""
        async with self._links.for_call(context) as link:
            outbox = LoopOutbox(account, link)
            conversation = begin(outbox)
            intake = Intake(conversation, outbox, self._table_thread, assembler, account)
            read = partial(intake.read, first, link or requests)
            await converse(context, outbox, read, close=partial(self._post, conversation.close))

    def _assembler(self, noun: str) -> transport.Assembler:
        check = partial(self._limits.check, "max_message_bytes", noun=noun)
        return transport.Assembler(check, writable=False)

    def _post(self, job: Callable[..., object], *arguments: Any) -> None:
        self._table_thread.post(partial(job, *arguments))

    async def _on_table_thread(self, job: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        future = self._table_thread.call(partial(job, *arguments, **keywords))
        return await asyncio.wrap_future(future)

    def _wake_watchers(self) -> None:
        self._run_changed.set()
        self._run_changed = asyncio.Event()


def _host_of(peer: str) -> str:
    """Takes the host from gRPC's name for a peer: "ipv4:10.0.0.1:5555" or "ipv6:%5B::1%5D:5555"."""
    return unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
