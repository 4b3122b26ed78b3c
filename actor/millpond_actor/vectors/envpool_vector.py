"""EnvPool's C++ vectors."""

from typing import Any, NoReturn

import numpy as np

from millpond_actor.vectors.base import Flags, Identity, Moved, Vector, copied
from millpond_actor.vectors.info import InfoPicker
from millpond_actor.vectors.seeds import Seeds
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


class EnvPoolVector(Vector):
    """A pool takes its seeds, of 31 bits, only as it is made. So each reset makes a new one."""

    def __init__(
        self, identity: Identity, lanes: int, kwargs: dict[str, Any], picker: InfoPicker
    ) -> None:
        envpool = import_envpool()
        spec = envpool.make_spec(identity.id, **kwargs)
        spaces = Spaces(spec.gymnasium_observation_space, spec.gymnasium_action_space)
        super().__init__(lanes, spaces, identity._replace(version=envpool.__version__))
        self._kwargs = {"num_threads": identity.workers, **kwargs}
        self._picker = picker
        self._pool: Any = None

    def _reset(self, seeds: Seeds) -> Tree:
        self._close()
        self._pool = import_envpool().make_gymnasium(
            self.identity.id, num_envs=self.lanes, seed=(seeds % 2**31).tolist(), **self._kwargs
        )
        return self._pool.reset()[0]

    def _step(self, actions: Tree) -> Moved:
        next_obs, reward, terminated, truncated, info = self._pool.step(actions)
        picked = self._picker.pick((info, np.ones(self.lanes, bool)))
        return Moved(next_obs, reward, terminated, truncated, picked)

    def _restart(self, ended: Flags, seeds: Seeds, next_obs: Tree) -> Tree:
        # Resetting at once spares the step that EnvPool would otherwise spend on it.
        obs = copied(next_obs)
        firsts, info = self._pool.reset(np.flatnonzero(ended).astype(np.int32))
        columns = flatten(obs)
        for path, first in flatten(firsts).items():
            columns[path][info["env_id"]] = first
        return obs

    def _render(self, lane: int) -> Any:
        if self._kwargs.get("render_mode") != "rgb_array":
            return None
        try:
            return self._pool.render([lane])[0]
        except RuntimeError as error:
            raise ConfigError(f'EnvPool cannot render "{self.identity.id}": {error}') from None

    def _cannot(self, method: str) -> NoReturn:
        raise ConfigError(f'EnvPool\'s "{self.identity.id}" cannot {method}')

    def _close(self) -> None:
        if self._pool is not None:
            self._pool.close()
