"""Gathers the steps of a vector whose lanes all have one policy into the columns of a chunk."""

from collections.abc import Set

import numpy as np
import torch

from millpond_actor.recording.chunks import ChunkFinisher, check_field_names, step_fields
from millpond_actor.recording.uploads import UploadedObservations
from millpond_actor.stepping.driver import Driver, Move
from millpond_actor.stepping.recorder import Recorder
from millpond_core.data.arrays import to_numpy
from millpond_core.data.tree import Tree, flatten, map_tree
from millpond_core.errors import EnvError
from millpond_core.policies.base import has_state


class Rollout:
    """Cuts a driver's steps into chunks.

    Args:
        driver: Takes the steps.
        replays: Whether a table will serve the steps more than once.
    """

    def __init__(self, driver: Driver, replays: bool = False) -> None:
        self.device = driver.device
        self._driver = driver
        self._recorder = Recorder()
        self._state_recorder = Recorder()
        self._uploads = UploadedObservations(driver)
        vector = driver.vector
        self._finisher = ChunkFinisher(
            vector, vector.spaces, driver.acting, replays, driver.finish_chunk
        )

    def collect(self, length: int, on_gpu: bool = False) -> tuple[Tree, Tree | None]:
        """Takes the next `length` steps of every lane.

        With `on_gpu`, for a policy that is on one, the observations and the recurrent state are
        tensors there, as are the actions for a tensor simulator. All else is on the host.

        Returns:
            The steps as [T, B, ...] columns, and the recurrent state from before them, [B, ...].
            The state is None for a policy with no memory.

        Raises:
            ChunkError: The steps fail one of the `ChunkChecks`.
            EnvError: The environment failed.
            MillpondError: Two fields have one name, or a field is missing from some steps.
        """
        driver = self._driver
        is_from_gpu = all(isinstance(each, torch.Tensor) for each in flatten(driver.obs).values())
        uploads = self._uploads if on_gpu and not is_from_gpu else None
        chunk, policy_fields = self._take_steps(length, uploads)
        return self._finisher.finish(chunk, policy_fields, on_gpu, uploads)

    def _take_steps(
        self, length: int, uploads: UploadedObservations | None
    ) -> tuple[dict[str, Tree], Set[str]]:
        """Returns the steps' `columns`, `state_before` and `states_after`, and the policy's fields.

        The states after the steps are those that go with `next_obs`, from before any reset.
        """
        driver = self._driver
        state_before = map_tree(torch.clone, driver.state)
        self._recorder.start(length)
        self._state_recorder.start(length)
        if uploads:
            uploads.start(length)
        for _ in range(length):
            obs, first, action, fields, state_after, step = self._move()
            check_field_names(of_policy=fields.keys(), of_info=step.info.keys())
            self._recorder.add(step_fields(obs, action, step, first) | fields)
            if has_state(state_before):
                self._state_recorder.add(state_after)
            if uploads:
                uploads.add()
            driver.log_info(step)
        chunk = {
            "columns": self._recorder.columns(),
            "state_before": state_before,
            "states_after": self._state_recorder.columns(),
        }
        return chunk, fields.keys()

    def _move(self) -> Move:
        try:
            return self._driver.move()
        except EnvError:
            # If an action was not finite, an observation is the likeliest cause.
            every_lane = np.ones(self._driver.vector.lanes, bool)
            obs = map_tree(to_numpy, self._driver.obs)
            self._finisher.observation_checks.check_acted_on(obs, every_lane)
            raise
