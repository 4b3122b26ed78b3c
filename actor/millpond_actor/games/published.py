"""The opponents' files that learners publish, so that an actor needs no access to their folders."""

from collections.abc import Iterable

from millpond_core.client.run import RunClient
from millpond_core.errors import RunFinishedError
from millpond_core.policies.base import Policy
from millpond_core.policies.files.policy_file import policy_from_bytes
from millpond_core.policies.opponents import OF_THE_POOL, SAVED, published_as
from millpond_core.policies.spaces.supported import Spaces

_POLL_SECONDS = 0.05


class PublishedOpponents:
    """Follows what these learners publish. A pool's members have names that no file could."""

    def __init__(self, client: RunClient, learners: Iterable[str]) -> None:
        self._client = client
        self._watchers = {name: client.watch(published_as(name), timeout=0) for name in learners}
        self._files: dict[str, dict[str, bytes]] = {}

    def refresh(self) -> list[str]:
        """Takes in what is new, and waits for the first of each. Returns the names that have gone.

        Raises:
            RunFinishedError: The run has finished.
        """
        before = self._all()
        for learner, watcher in self._watchers.items():
            while True:
                try:
                    files = next(watcher).weights
                except StopIteration:
                    raise RunFinishedError("the run has finished") from None
                except TimeoutError:
                    if learner in self._files:
                        break
                    self._client.pause(_POLL_SECONDS)
                else:
                    self._files[learner] = {
                        _name(learner, key): each.numpy().tobytes() for key, each in files.items()
                    }
        return [*(before.keys() - self._all().keys())]

    def pool_of(self, learner: str) -> list[str]:
        """Returns the names of a learner's earlier policies."""
        prefix = _name(learner, OF_THE_POOL)
        return sorted(name for name in self._files[learner] if name.startswith(prefix))

    def policy_of(self, name: str, spaces: Spaces) -> Policy:
        return policy_from_bytes(self._all()[name])

    def _all(self) -> dict[str, bytes]:
        return {name: file for files in self._files.values() for name, file in files.items()}


def _name(learner: str, key: str) -> str:
    """Returns a player's name. A NUL keeps a pool's members apart from any path in a config."""
    return key.removeprefix(SAVED) if key.startswith(SAVED) else f"\0{learner}/{key}"
