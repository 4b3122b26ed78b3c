"""A tensor vector so cheap that the trainer's own speed shows. It has rsl_rl's `VecEnv` form."""

from typing import Any

import torch
from torch import Tensor

import millpond

try:
    from tensordict import TensorDict
except ImportError:  # It comes with rsl_rl, and Millpond takes a plain mapping too.
    TensorDict = None


@millpond.register_env("Points", vector=True)
class Points:
    """Each lane pushes a point in 12 dimensions to the origin. It sees its position and speed."""

    num_actions = 12
    max_episode_length = 200
    cfg = None

    def __init__(self, lanes: int, device: str = "cpu") -> None:
        self.num_envs = lanes
        self.device = device
        self.episode_length_buf = torch.randint(self.max_episode_length, (lanes,), device=device)
        self._position = torch.randn(lanes, self.num_actions, device=device)
        self._speed = torch.zeros_like(self._position)

    def get_observations(self) -> Any:
        obs = {"policy": torch.cat([self._position, self._speed], dim=1)}
        return TensorDict(obs, batch_size=[self.num_envs]) if TensorDict else obs

    def step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, dict[str, Tensor]]:
        self._speed = 0.9 * self._speed + 0.1 * actions.clamp(-1, 1)
        self._position = self._position + 0.1 * self._speed
        reward = -self._position.square().mean(dim=1)
        self.episode_length_buf += 1
        done = self.episode_length_buf >= self.max_episode_length
        self.episode_length_buf *= ~done
        self._position = torch.randn_like(self._position).where(done[:, None], self._position)
        self._speed *= ~done[:, None]
        return self.get_observations(), reward, done, {"time_outs": done}
