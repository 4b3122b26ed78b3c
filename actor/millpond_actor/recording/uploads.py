"""A CPU simulator's observations as columns on the policy's GPU, for tables that are there too."""

import numpy as np

from millpond_actor.stepping.driver import Driver
from millpond_actor.stepping.recorder import Recorder
from millpond_core.data.arrays import DTYPE_NAMES
from millpond_core.data.placed import assign, beside, dtype_name, rows_differ
from millpond_core.data.tree import Tree, at, flatten, nest


class UploadedObservations:
    """Keeps the uploads that a policy acts on, so that a CPU simulator's go up only once."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._recorder = Recorder()

    def start(self, length: int) -> None:
        self._recorder.start(length + 1)
        self.add()

    def add(self) -> None:
        """Uploads and keeps the observations of the driver's next move."""
        self._recorder.add({"obs": self._driver.uploaded_obs()})

    def columns(self, on_host: Tree) -> dict[str, Tree]:
        """Returns `obs` and `next_obs` on the GPU, given the chunk's columns on the host.

        It uploads only each `next_obs` that was not acted on, such as an episode's last.
        """
        columns = {}
        for path, seen in flatten(self._recorder.columns()["obs"]).items():
            obs, next_obs = at(on_host["obs"], path), at(on_host["next_obs"], path)
            latest = np.asarray(at(self._driver.obs, path))
            if {DTYPE_NAMES[each.dtype] for each in (obs, next_obs, latest)} == {dtype_name(seen)}:
                lanes = len(latest)
                before, after = (each.reshape(-1, *latest.shape[1:]) for each in (obs, next_obs))
                differs = (
                    rows_differ(after[:-lanes], before[lanes:]),
                    rows_differ(after[-lanes:], latest),
                )
                unseen = np.flatnonzero(np.concatenate(differs))
                obs, next_obs = seen[:-1], seen[1:].clone()
                if len(unseen):
                    assign(next_obs.flatten(0, 1), unseen, beside(after[unseen], seen))
            columns["obs", *path], columns["next_obs", *path] = obs, next_obs
        uploaded: dict[str, Tree] = nest(columns)
        return uploaded
