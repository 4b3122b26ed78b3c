"""The broker's counters, read without waiting for the table thread."""

from millpond_core.proto import replay_pb2 as pb
from millpond_replay.broker import Broker
from millpond_replay.paths.feed import PathFeed


def read_status(broker: Broker) -> pb.Status:
    return pb.Status(
        tables={name: _table(feed) for name, feed in broker.feeds.items()},
        policy_versions={name: version for name, (version, _) in broker.policies.copy().items()},
        actors=len(broker.writers),
        waiting_actors=len(broker.waiting_writers),
        episodes=broker.episodes.count,
        mean_return=broker.episodes.mean_return,
        finished=broker.finished,
    )


def _table(feed: PathFeed) -> pb.Status.Table:
    store = feed.store
    return pb.Status.Table(
        kind=store.settings.kind,
        device=str(store.device),
        capacity=store.settings.capacity,
        spec_fingerprint=store.spec.fingerprint if store.spec else "",
        inserted_steps=store.inserted,
        open_steps=store.open,
        ready_steps=store.ready.steps,
        prefetched_steps=store.reserved,
        sampled_steps=store.sampled,
        dropped_steps=store.dropped,
        credited_steps=sum(lease.lanes * max(lease.length, 0) for lease in feed.leases.copy()),
        expired_leases=feed.expired_leases,
        refused_chunks=feed.refused_chunks,
        fill_ratio=min(store.held / store.settings.capacity, 1.0),
        policy_lag=store.lag,
        samplers=len(feed.samplers),
        writer_blocked_seconds=feed.writer_blocked_seconds,
        sampler_blocked_seconds=feed.sampler_blocked_seconds,
    )
