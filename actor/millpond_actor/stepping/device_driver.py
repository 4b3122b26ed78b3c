"""A driver whose steps stay on the device of a simulator that gives tensors."""

from typing import Any

import numpy as np

from millpond_actor.adapters.tensor_vector import TensorVector
from millpond_actor.stepping.acting import to_tensors
from millpond_actor.stepping.driver import Driver, call_env
from millpond_actor.stepping.recorder import Recorder
from millpond_actor.vectors.base import Step
from millpond_actor.vectors.info import RAW_REWARD
from millpond_core.data.tree import Tree, map_tree, nest
from millpond_core.errors import EnvError
from millpond_core.tensors.transfer import start_copy_to_host


class DeviceDriver(Driver):
    """Steps the simulator of a `TensorVector` directly, so that no move waits for the device.

    What needs the host is done once for each chunk, in `finish_chunk`: the check of the actions,
    the numbering of episodes, and the reading of the simulator's extras.
    """

    vector: TensorVector

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.obs = map_tree(self.acting.copy_on_device, to_tensors(self.obs))
        self._first = self.acting.copy_on_device(to_tensors(self._first))
        self._unnumbered: Any = np.zeros(self.vector.lanes, np.int64)
        self._extras: list[dict[str, Any]] = []
        self._info_recorder = Recorder()

    def log_info(self, step: Step) -> None:
        """Does nothing, since `finish_chunk` counts the steps."""

    def finish_chunk(self, columns: Tree) -> dict[str, Tree]:
        # Actions that stay on the GPU are not among the columns, once they have proved finite.
        if not np.isfinite(columns.get("action", 0)).all():
            raise EnvError("the policy gave an action that is not finite")
        if RAW_REWARD in columns:  # It has the dtype that it would have with no wrappers.
            columns[RAW_REWARD] = columns[RAW_REWARD].astype(columns["reward"].dtype)
        ended = columns["terminated"] | columns["truncated"]
        self._info_recorder.start(len(ended))
        for extras, lanes in zip(self._extras, ended, strict=True):
            self._info_recorder.add(nest(self.vector.pick(extras)))
            self.vector.info_log.count(lanes)
        self._extras.clear()
        columns["episode_id"], columns["seed"] = self.vector.number_episodes(ended)
        info: dict[str, Tree] = self._info_recorder.columns()
        return info

    def _step(self, action: Tree) -> tuple[Tree, Step]:
        step: Any = call_env(self.heartbeat, self.vector.simulator.step, action)
        self.obs = step.obs
        # The extras have reached the host by the time that the chunk has.
        self._extras.append(map_tree(_on_its_way_to_the_host, step.extras))
        return action, Step(
            next_obs=step.next_obs,
            reward=step.reward,
            terminated=step.terminated,
            truncated=step.truncated,
            skip=None,
            obs=step.obs,
            info={} if step.score is None else {RAW_REWARD: step.score},
            episode_id=self._unnumbered,
            seed=self._unnumbered,
        )


def _on_its_way_to_the_host(extra: Any) -> Any:
    return start_copy_to_host(extra) if getattr(extra, "is_cuda", False) else extra
