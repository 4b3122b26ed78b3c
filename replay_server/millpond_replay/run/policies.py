"""The newest version of each policy, and who may publish it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from millpond_core.errors import MillpondError, PolicyTakenError, ServerUnavailableError
from millpond_replay.run.ledger import LARGEST_NUMBER, Ledger

_BYTES_BESIDE_A_POLICY = 1024  # Its bookkeeping counts too, so that tiny ones cannot be endless.


class Published(NamedTuple):
    """One version of a policy.

    Attributes:
        weights: A safetensors file, which the server does not read.
        origin: The publisher's id and its number for this policy, if it gave them.
        is_last: Whether its training is over, so that no more steps are wanted for it.
    """

    version: int
    weights: bytes
    origin: str = ""
    is_last: bool = False


@dataclass(eq=False)
class PublishCall:
    """Stands for one open Publish call, and has the names that it has published."""

    names: set[str] = field(default_factory=set)


class _Owner(NamedTuple):
    publisher_id: str
    call: PublishCall


class Policies:
    """Versions never go back, even across a restart. `on_change` is called after each new one."""

    def __init__(self, ledger: Ledger, on_change: Callable[[], None], max_bytes: float) -> None:
        self._ledger = ledger
        self._max_bytes = max_bytes
        self._on_change = on_change
        self._newest: dict[str, Published] = {}
        self._owners: dict[str, _Owner] = {}

    def get(self, name: str) -> Published | None:
        return self._newest.get(name)

    def newest(self) -> dict[str, Published]:
        """Returns the newest version of every policy, by name."""
        return self._newest.copy()

    def highest_version(self, name: str) -> int:
        """Returns the highest version that this server or an earlier one may have given out."""
        return self._ledger.versions.get(name, 0)

    def publish(
        self,
        call: PublishCall,
        name: str,
        weights: bytes | memoryview,
        *,
        publisher_id: str = "",
        sequence: int = 0,
        after_version: int = 0,
        resumes: bool = False,
        version: int = 0,
        is_last: bool = False,
    ) -> int:
        """Returns the version of these weights. The keywords are those of `PublishRequest`.

        The newest policy keeps its version if its publisher sends it again after a break.
        """
        self._check_room(name, len(weights))
        self._claim(name, _Owner(publisher_id, call))
        self.learn_of(name, after_version)
        origin = f"{publisher_id}/{sequence}" if publisher_id else ""
        newest = self._newest.get(name)
        if version:
            self.learn_of(name, version)
            if not newest or version > newest.version:
                self._set(name, Published(version, bytes(weights), origin))
        elif newest and resumes and newest.weights == weights:
            # A new version would only make the steps that the tables hold look older.
            self._newest[name] = newest._replace(origin=origin)
        elif not (newest and origin and newest.origin == origin):
            self._set(name, Published(self._ledger.next_version(name), bytes(weights), origin))
        self._newest[name] = self._newest[name]._replace(is_last=is_last)
        return self._newest[name].version

    def end_call(self, call: PublishCall) -> None:
        """Frees the names that a call owned."""
        self._owners = {name: own for name, own in self._owners.items() if own.call is not call}

    def learn_of(self, name: str, version: int) -> None:
        """Notes that a client has had this version, perhaps from an earlier server.

        The weights held here then get a higher one, so that the client never sees a version fall.
        """
        if version > self.highest_version(name):
            if version >= LARGEST_NUMBER:
                raise MillpondError(f"{version} is not a policy's version")
            self._ledger.versions[name] = version
            if name in self._newest:
                self.restore(name, self._newest[name])

    def restore(self, name: str, policy: Published) -> None:
        """Holds a policy again, under a new version if a higher one may have been given out."""
        highest = self.highest_version(name)
        # Shards must agree on versions, so there only a publisher may give one.
        if highest > policy.version and self._ledger.shard.total == 1:
            policy = policy._replace(version=self._ledger.next_version(name))
        self._ledger.versions[name] = max(highest, policy.version)
        self._set(name, policy)

    def _check_room(self, name: str, size: int) -> None:
        sizes = {each: len(policy.weights) for each, policy in self._newest.items()} | {name: size}
        total = sum(len(each) + size + _BYTES_BESIDE_A_POLICY for each, size in sizes.items())
        if total > self._max_bytes:
            raise MillpondError(
                f"the server's {len(sizes):,} policies would have {total:,} bytes, but "
                f"server.max_policy_bytes is {self._max_bytes:,}: raise it, or use names again"
            )

    def _claim(self, name: str, claimant: _Owner) -> None:
        """A name passes from one open call to another only if both have the same publisher id."""
        owner = self._owners.get(name, claimant)
        if owner.call is not claimant.call:
            if not (claimant.publisher_id and claimant.publisher_id == owner.publisher_id):
                raise PolicyTakenError(
                    f'policy "{name}" has another publisher, which is still live'
                )
            if name in claimant.call.names:
                raise ServerUnavailableError("this publisher has connected again")
        self._owners[name] = claimant
        claimant.call.names.add(name)

    def _set(self, name: str, policy: Published) -> None:
        self._newest[name] = policy
        self._on_change()
