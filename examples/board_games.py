"""Tic-tac-toe and Connect Four, each with a script that wins or blocks when it can.

millpond train self-play --plugin examples/board_games.py --env ConnectFour --out runs/four
millpond evaluate runs/four --plugin examples/board_games.py --against win-or-block
"""

import random
from functools import partial

import numpy as np
import pettingzoo

import millpond

millpond.register_env("TicTacToe")(partial(pettingzoo.make, "aec", "classic/tictactoe-v3"))
millpond.register_env("ConnectFour")(partial(pettingzoo.make, "aec", "classic/connect_four-v3"))

DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))


def completes_a_line(stones: np.ndarray, row: int, column: int, length: int) -> bool:
    """Tells whether one more of these stones, at that place, would make a line of `length`."""

    def run(down: int, right: int) -> int:
        count, r, c = 0, row + down, column + right
        while 0 <= r < stones.shape[0] and 0 <= c < stones.shape[1] and stones[r, c]:
            count, r, c = count + 1, r + down, c + right
        return count

    return any(run(down, right) + 1 + run(-down, -right) >= length for down, right in DIRECTIONS)


@millpond.register_opponent("win-or-block")
def win_or_block(obs: dict[str, np.ndarray]) -> int:
    board = obs["observation"]  # Its first plane has the player's own stones.
    allowed = np.flatnonzero(obs["action_mask"]).tolist()
    if board.shape[0] == 3:
        length, places = 3, [divmod(action, 3) for action in allowed]
    else:  # A stone falls to the lowest free row of its column.
        length, places = 4, [(5 - int(board[:, action].sum()), action) for action in allowed]
    for plane in (0, 1):
        for action, place in zip(allowed, places, strict=True):
            if completes_a_line(board[..., plane], *place, length):
                return int(action)
    return int(random.choice(allowed))
