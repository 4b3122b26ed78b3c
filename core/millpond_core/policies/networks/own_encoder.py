"""A user's network as the encoder of a built-in policy."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from millpond_core.data.tree import KeyPath, Tree, at, map_tree, nest
from millpond_core.errors import ConfigError
from millpond_core.policies.networks.normalize import RunningMoments
from millpond_core.policies.settings import ENCODERS, NetworkSettings
from millpond_core.policies.spaces.entries import Space, entries, placeholder
from millpond_core.policies.spaces.inputs import standardized_entries


class OwnEncoder(nn.Module):
    """Maps [N, ...] observations to [N, width] features, as `Encoder` does.

    The user's network is made for, and gets, all entries but those `left_out`. They come as the
    environment gave them, except for the floats that `normalize_obs` standardises.

    Raises:
        ConfigError: The network does not take `encoder_kwargs`, or gives no [N, width] features.
    """

    static = True

    def __init__(
        self, space: Space, settings: NetworkSettings, left_out: Collection[KeyPath] = ()
    ) -> None:
        super().__init__()
        seen = {path: entry for path, entry in entries(space).items() if path not in left_out}
        self._paths = list(seen)
        self._standardized = sorted(standardized_entries(space, settings) & seen.keys())
        moments = [RunningMoments(seen[path].shape) for path in self._standardized]
        self.moments = nn.ModuleList(moments)

        name = settings.encoder
        arguments = (_as_space(nest(seen)),)
        try:
            inspect.signature(ENCODERS[name]).bind(*arguments, **settings.encoder_kwargs)
        except TypeError as error:
            raise ConfigError(
                f'encoder "{name}" must take the observation space, and then '
                f"policy.encoder_kwargs: {error}"
            ) from None
        self.network: nn.Module = ENCODERS[name](*arguments, **settings.encoder_kwargs)
        if not isinstance(self.network, nn.Module):
            raise ConfigError(f'encoder "{name}" must be a torch.nn.Module')
        self.width = self._measure_width(name, space)

    def forward(self, obs: Tree) -> Tensor:
        leaves = {path: at(obs, path) for path in self._paths}
        for path, moments in self._normalizers():
            leaves[path] = moments.standardize(leaves[path].float())
        features: Tensor = self.network(nest(leaves))
        return features

    def observe(self, obs: Tree, real: Tensor | None = None) -> None:
        """Updates the moments that normalise observations, from the rows that are `real`."""
        for path, moments in self._normalizers():
            moments.update(at(obs, path), real)

    def _normalizers(self) -> Any:
        return zip(self._standardized, self.moments, strict=True)

    @torch.no_grad()
    def _measure_width(self, name: str, space: Space) -> int:
        """Runs the network once, which also gives lazy layers their sizes."""
        obs = map_tree(lambda leaf: torch.stack([torch.tensor(leaf)] * 2), placeholder(space))
        modes = {module: module.training for module in self.modules()}
        features = self.eval()(obs)
        for module, training in modes.items():
            module.training = training
        if not (isinstance(features, Tensor) and features.ndim == 2 and len(features) == 2):
            found = list(features.shape) if isinstance(features, Tensor) else type(features)
            raise ConfigError(
                f'encoder "{name}" must map N observations to [N, features], but for 2 it gave '
                f"{found}: flatten its output"
            )
        return int(features.shape[1])


def _as_space(tree: Tree) -> Space:
    if isinstance(tree, Mapping) and not isinstance(tree, spaces.Space):
        return spaces.Dict({name: _as_space(part) for name, part in tree.items()})
    space: Space = tree
    return space
