"""The one owner of all that a server knows of its run."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from pydantic import BaseModel

from millpond_core.data.arrays import Array
from millpond_core.data.spec import Field
from millpond_core.data.tree import KeyPath
from millpond_core.errors import ConfigError, MillpondError, ServerUnavailableError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.run_info import Environment, RunInfo, Total
from millpond_core.wire.messages import run_from_message, run_to_message
from millpond_replay.run.episodes import Episodes
from millpond_replay.run.ledger import LARGEST_NUMBER, Ledger
from millpond_replay.run.logged import LoggedMeans
from millpond_replay.run.policies import Policies, Published
from millpond_replay.tables.frames import Count, Frame

_BYTE = Field("uint8")


class _Saved(BaseModel):
    seeds: Count
    episodes: Count
    policies: dict[str, tuple[Count, str]]  # Each has its version and its origin.
    episodes_by_policy: dict[str, tuple[Count, list[float]]] = {}  # The count, and recent returns.


@dataclass
class Results:
    """What the environments of some writers have reported.

    Attributes:
        episodes: The count and the returns of the episodes that have ended.
        logged: The means of what the environments have logged. A snapshot leaves them out.
    """

    episodes: Episodes = field(default_factory=Episodes)
    logged: LoggedMeans = field(default_factory=LoggedMeans)


class Run:
    """Only the table thread changes a run. Any thread may read it.

    A run that has finished may be trained further on a server that was started again. Such a
    server therefore waits to see who comes. The run is finished again as soon as one of its old
    clients is back, and it is reopened by a learner that starts.

    Attributes:
        info: The settings, spaces and environment, and whether the run has finished. It is replaced
            whole, so a reader never sees half of a change.
        policies: The newest version of each policy.
        results: Those of all the writers.
        results_by_policy: Those of the writers of each policy that has been published.
    """

    def __init__(self, ledger: Ledger, max_policy_bytes: float = math.inf) -> None:
        self.info = RunInfo()
        self.policies = Policies(ledger, on_change=self._notify, max_bytes=max_policy_bytes)
        self.results = Results()
        self.results_by_policy: dict[str, Results] = {}
        self.shard = ledger.shard
        self._ledger = ledger
        self._listeners: list[Callable[[], None]] = []
        # An earlier server finished the run, and no learner has yet reopened or finished it here.
        self._may_reopen = ledger.finished

    @property
    def has_finished(self) -> bool:
        """Whether the run has finished, here or on an earlier server, and was not reopened."""
        return self._ledger.finished

    @property
    def info_for_joining(self) -> RunInfo:
        """The run for a client that joins. It is empty while undecided, so the client waits."""
        return RunInfo() if self._may_reopen and not self.info.finished else self.info

    @property
    def reserved_seeds(self) -> int:
        """No seed from this number up has been given out."""
        return self._ledger.seeds

    def subscribe(self, listener: Callable[[], None]) -> None:
        """Has `listener` called on the table thread after each change to `info` or a policy."""
        self._listeners.append(listener)

    def update(self, change: RunInfo) -> RunInfo:
        """Takes the parts that `change` has, and returns the run. A refusal changes nothing."""
        run = self.info
        # No learner will come to a run that has finished, so its clients must not wait for one.
        if not (self._may_reopen or run.finished) or run.fingerprint or run.settings:
            _check_same_run(run, change)
        if run.environment and change.environment:
            _check_same_environment(run.environment, change.environment)
        if run.spaces and change.spaces and run.spaces != change.spaces:
            raise ConfigError("this actor's observation or action space is not that of the run")
        was_waiting = self._may_reopen
        if change.settings:  # Only a learner that is starting sends these.
            self._reopen()
        elif change.fingerprint:
            self.note_old_client()
        self.info = RunInfo(
            settings=change.settings or run.settings,
            fingerprint=change.fingerprint or run.fingerprint,
            spaces=change.spaces or run.spaces,
            environment=run.environment or change.environment,
            finished=self.info.finished or change.finished,
        )
        if change.finished:
            self._may_reopen = False
            self._ledger.note_finished(True)
        if self.info != run or was_waiting:
            self._notify()
        return self.info

    def add_results(self, policy: str, episodes: Array, logged: Mapping[str, Total]) -> None:
        """Counts the episodes that have ended in a chunk, and what was logged during it."""
        if policy not in self.results_by_policy and self.policies.get(policy):
            self.results_by_policy[policy] = Results()
        for results in filter(None, (self.results, self.results_by_policy.get(policy))):
            results.episodes.add(episodes)
            results.logged.add(logged)

    def note_old_client(self) -> None:
        """Learns that a client is reconnecting. If the run had finished, it is now told so."""
        if self._may_reopen and not self.info.finished:
            self.info = replace(self.info, finished=True)
            self._notify()

    def note_new_publisher(self) -> None:
        """Reopens a run of the user's own learner, which announces itself in no other way."""
        if not self.info.fingerprint:
            self._reopen()

    def reserve_seeds(self, count: int, at_least: int) -> int:
        """Returns the first of `count` numbers, none below `at_least`, that no one else gets."""
        if at_least >= LARGEST_NUMBER:
            raise MillpondError(f"{at_least} seeds cannot have been used")
        return self._ledger.reserve_seeds(count, at_least)

    def save(self) -> tuple[Frame, list[Frame]]:
        """Returns the run's part of a snapshot's first frame, and a frame for each policy."""
        policies = self.policies.newest()
        saved = _Saved(
            seeds=self._ledger.seeds,
            episodes=self.results.episodes.count,
            policies={name: (each.version, each.origin) for name, each in policies.items()},
            episodes_by_policy={
                name: (each.episodes.count, [*each.episodes.recent_returns])
                for name, each in self.results_by_policy.items()
            },
        )
        # The settings come again from the learner, and the ledger has whether the run has finished.
        info = run_to_message(replace(self.info, settings=b"", finished=False))
        arrays: dict[KeyPath, Array] = {
            ("run",): np.frombuffer(info.SerializeToString(), np.uint8),
            ("returns",): np.array(self.results.episodes.recent_returns, np.float64),
        }
        weights = [
            Frame("policy", {"name": name}, {("bytes",): np.frombuffer(each.weights, np.uint8)})
            for name, each in policies.items()
        ]
        return Frame("server", saved.model_dump(mode="json"), arrays), weights

    def restore(self, head: Frame, weights: Sequence[Frame]) -> None:
        """Undoes `save`, in a run that is new."""
        saved = _Saved.model_validate(head.notes)
        self.info = saved_info(head)
        self._ledger.seeds = max(self._ledger.seeds, saved.seeds)
        self.results.episodes.extend(saved.episodes, head.column(("returns",), Field("float64")))
        for name, (count, returns) in saved.episodes_by_policy.items():
            self.results_by_policy[name] = results = Results()
            results.episodes.extend(count, np.array(returns))
        for frame in weights:
            name = frame.notes["name"]
            version, origin = saved.policies[name]
            policy = Published(version, frame.column(("bytes",), _BYTE).tobytes(), origin)
            self.policies.restore(name, policy)

    def _reopen(self) -> None:
        if self._may_reopen:
            self._may_reopen = False
            self._ledger.note_finished(False)
            self.info = replace(self.info, finished=False)

    def _notify(self) -> None:
        for listener in self._listeners:
            listener()


def saved_info(head: Frame) -> RunInfo:
    """Returns the run that `Run.save` put into a snapshot's first frame."""
    return run_from_message(pb.Run.FromString(head.column(("run",), _BYTE).tobytes()))


def _check_same_run(run: RunInfo, change: RunInfo) -> None:
    if change.fingerprint and not (run.fingerprint or change.settings):
        # The client belongs to a run that this server has not heard of, as after a restart.
        raise ServerUnavailableError("it is waiting for the run's learner")
    if change.fingerprint and run.fingerprint:
        same = change.fingerprint == run.fingerprint
    else:
        same = not (run.settings and change.settings) or run.settings == change.settings
    if not same:
        raise ConfigError(
            "this server has a run with other settings; for a new run, start it with another --out"
        )


def _check_same_environment(of_the_run: Environment, given: Environment) -> None:
    for part in ("id", "version", "config_hash"):
        ours, theirs = getattr(of_the_run, part), getattr(given, part)
        if ours != theirs:
            raise ConfigError(f"this environment has {part} {theirs!r}, but the run's has {ours!r}")
