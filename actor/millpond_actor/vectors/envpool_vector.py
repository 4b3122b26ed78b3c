"""EnvPool's C++ vectors."""

from typing import Any

import numpy as np
import numpy.typing as npt

from millpond_actor.vectors.base import Step, copied, legal
from millpond_actor.vectors.info import InfoPicker
from millpond_core.errors import ConfigError
from millpond_core.spaces import Spaces
from millpond_core.tree import Tree, flatten


def import_envpool() -> Any:
    try:
        import envpool
    except ModuleNotFoundError as error:
        if error.name != "envpool":
            raise
        raise ConfigError(
            'env.backend = "envpool" needs the envpool extra: pip install "envpool>=1.2.5"'
        ) from None
    return envpool


class EnvPoolVector:
    def __init__(
        self,
        id: str,
        lanes: int,
        seed: int,
        workers: int,
        kwargs: dict[str, Any],
        picker: InfoPicker,
    ) -> None:
        self._pool = import_envpool().make_gymnasium(
            id, num_envs=lanes, batch_size=lanes, num_threads=workers, seed=seed, **kwargs
        )
        self.lanes, self._picker = lanes, picker
        self.spaces = Spaces(self._pool.observation_space, self._pool.action_space)

    def reset(self) -> Tree:
        return self._pool.reset()[0]

    def step(self, actions: npt.NDArray[Any]) -> Step:
        next_obs, reward, terminated, truncated, info = self._pool.step(
            legal(actions, self.spaces.action)
        )
        obs, picked = next_obs, self._picker.pick((info, np.ones(self.lanes, bool)))
        if len(ended := np.flatnonzero(terminated | truncated)):
            # Resetting at once spares the step that EnvPool would otherwise spend on it.
            obs = copied(next_obs)
            firsts, info = self._pool.reset(ended.astype(np.int32))
            columns = flatten(obs)
            for path, first in flatten(firsts).items():
                columns[path][info["env_id"]] = first
        return Step(next_obs, reward, terminated, truncated, None, obs, picked)

    def close(self) -> None:
        self._pool.close()
