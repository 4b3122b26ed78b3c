"""A GRU or an LSTM, whose state is zeros at the start of each episode."""

import torch
from torch import Tensor, nn

State = dict[str, Tensor]


class Core(nn.Module):
    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.width, self._names = size, ("hidden", "cell") if kind == "lstm" else ("hidden",)
        self.cells = nn.LSTM(inputs, size) if kind == "lstm" else nn.GRU(inputs, size)
        for name, parameter in self.cells.named_parameters():
            if name.startswith("bias"):
                nn.init.zeros_(parameter)
            else:
                nn.init.orthogonal_(parameter)
        # The second gate of both keeps the old state. Starting it open lets gradients reach back.
        nn.init.ones_(self.cells.get_parameter("bias_hh_l0")[size : 2 * size])

    def initial_state(self, lanes: int) -> State:
        like = next(self.parameters())
        return {name: like.new_zeros(lanes, self.width) for name in self._names}

    def step(self, features: Tensor, state: State) -> tuple[Tensor, State]:
        output, state = self._run(features[None], state)
        return output[0], state

    def unroll(self, features: Tensor, state: State, first: Tensor, real: Tensor) -> Tensor:
        """`features` and the result have a row for each true entry of `real`, which is [T, B].

        Each stretch of one episode gets a column of its own, so that one fused call runs them all.
        """
        length, count = real.shape
        restarts = first & real
        restarts[0] = False  # there `state` is what the actor had, whether or not it is a start
        times = torch.arange(length, device=real.device)[:, None].expand(length, count)
        began = (times * restarts).cummax(0).values
        own = torch.arange(count, device=real.device).expand(length, count)
        added = restarts.flatten().cumsum(0).view(length, count) + count - 1
        column, row = own.where(~restarts, added).gather(0, began)[real], (times - began)[real]
        extra = int(restarts.sum())
        grid = features.new_zeros(int(row.max()) + 1, count + extra, features.shape[1])
        fresh = self.initial_state(extra)
        states = {name: torch.cat([state[name], fresh[name]]) for name in self._names}
        return self._run(grid.index_put((row, column), features), states)[0][row, column]

    def _run(self, sequences: Tensor, state: State) -> tuple[Tensor, State]:
        before = tuple(state[name][None] for name in self._names)
        output, after = self.cells(sequences, before if len(before) > 1 else before[0])
        after = after if len(before) > 1 else (after,)
        return output, {name: each[0] for name, each in zip(self._names, after, strict=True)}
