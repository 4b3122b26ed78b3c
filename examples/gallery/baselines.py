"""The scores of random and of scripted play in the gallery, by a loop of one's own.

python examples/gallery/baselines.py examples/gallery/gallery.so
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import millpond

LANES = 1000
WAIT, SHOOT = 0, 1
rng = np.random.default_rng(0)


def at_random(obs: Any, wanted: Any) -> dict[str, Any]:
    masks = obs["action_mask"]
    choices = {name: (rng.random(mask.shape) + mask).argmax(1) for name, mask in masks.items()}
    return choices | {"shoot": rng.random((len(wanted), 2))}


def by_script(obs: Any, wanted: Any) -> dict[str, Any]:
    """Leads the first duck of the sign's colour that will still be there; else waits a tick."""
    x, y, speed, colour = np.moveaxis(obs["ducks"], 2, 0)
    ahead = x + speed * (2 + np.floor(4 * y))
    good = (obs["ducks_mask"] == 1) & (colour == wanted[:, None]) & (ahead > 0) & (ahead < 1)
    shoots = good.any(1) & (obs["action_mask"]["kind"][:, SHOOT] == 1)
    aim = np.stack([ahead, y], 2)[np.arange(len(wanted)), good.argmax(1)]
    return {"kind": np.where(shoots, SHOOT, WAIT), "wait": np.zeros(len(wanted), int), "shoot": aim}


def scores(library: str, player: Callable[[Any, Any], dict[str, Any]], lanes: int = LANES) -> Any:
    """Of each lane's first round."""
    with millpond.make_vector("Gallery", lanes, library=library) as vector:
        obs = vector.reset(seed=0)
        wanted, playing = obs["status"][:, 0].copy(), np.ones(lanes, bool)
        totals = np.zeros(lanes, np.int64)
        while playing.any():
            step = vector.step(player(obs, wanted))
            totals += step.info["raw_reward"] * playing
            playing &= ~(step.terminated | step.truncated)
            obs = step.obs
    return totals


if __name__ == "__main__":
    for name, player in (("random", at_random), ("scripted", by_script)):
        found = scores(sys.argv[1], player)
        print(f"{name}: mean {found.mean():.0f}, deviation {found.std():.0f}, in {LANES} rounds")
