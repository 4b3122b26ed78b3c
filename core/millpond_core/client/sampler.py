"""The reading end of a stream of batches, as its user sees it."""

from abc import ABC, abstractmethod
from typing import Any, Self

from millpond_core.data.batch import Batch
from millpond_core.data.tree import Tree


class Sampler(ABC):
    """An iterator of batches. Get one from `Client.sample`, for one thread.

    ```
    with client.sample("windows", size=256) as batches:
        for batch in batches:
            batches.update_priorities(batch.info.key, learn(batch))
    ```

    Batches arrive ahead of need. A path table keeps each until `next` has returned it, so one that
    goes stale, or that nobody uses, goes back to the table.
    """

    @property
    @abstractmethod
    def closed(self) -> bool:
        """Whether `close` has been called."""

    def __iter__(self) -> Self:
        return self

    @abstractmethod
    def __next__(self) -> Batch:
        """Waits for the next batch.

        Raises:
            StopIteration: The run has finished, and the table cannot fill another batch.
            TimeoutError: No batch came within the sampler's `timeout`. Nothing is lost.
            ServerUnavailableError: The server stayed away for longer than `reconnect_timeout`.
        """

    @abstractmethod
    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Sends new priorities to a window table, in the background.

        Batches that are already on their way were drawn without them. A key whose window has left
        the table is ignored and counted. This waits only if the server has fallen far behind.

        Args:
            keys: [N] int64, from `batch.info.key`.
            priorities: [N] finite numbers from 0 up. A window of priority 0 is never drawn.

        Raises:
            ConfigError: The table is a path table.
            MillpondError: A key or a priority is malformed. No priority is then changed.
            TimeoutError: The server did not catch up within the sampler's `timeout`. The call can
                be made again.
        """

    @abstractmethod
    def update_fields(self, keys: Any, columns: Tree) -> int:
        """Overwrites fields of a window table's steps, and waits until that is done.

        Batches that are already on their way were drawn before that.

        Args:
            keys: [N] int64, from `batch.info.key`.
            columns: A mapping, nested or not, of some of the table's fields to [N, window, ...]
                values. Those for padding are ignored. Where windows overlap, the last counts.

        Returns:
            How many of the keys were of windows that have left the ring. Those are ignored.

        Raises:
            MillpondError: The keys or the values do not fit the table. Nothing is then changed.
            TimeoutError: No answer came within the sampler's `timeout`. The call can be made again.
        """

    @abstractmethod
    def close(self) -> None:
        """Ends the stream. The table gets every priority, and takes back the prefetched batches."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
