"""The recurrent core, which gives a policy memory."""

import torch
from torch import Tensor, nn

State = dict[str, Tensor]


class Core(nn.Module):
    """A GRU or an LSTM of one layer, whose state is zeros at the start of each episode."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.width = size
        self._names = ("hidden", "cell") if kind == "lstm" else ("hidden",)
        self.cells = nn.LSTM(inputs, size) if kind == "lstm" else nn.GRU(inputs, size)
        for name, parameter in self.cells.named_parameters():
            if name.startswith("bias"):
                nn.init.zeros_(parameter)
            else:
                nn.init.orthogonal_(parameter)
        # In both kinds the second gate keeps the old state. It starts open, so that gradients
        # reach far back.
        nn.init.ones_(self.cells.get_parameter("bias_hh_l0")[size : 2 * size])

    def initial_state(self, lanes: int) -> State:
        like = next(self.parameters())
        return {name: like.new_zeros(lanes, self.width) for name in self._names}

    def step(self, features: Tensor, state: State) -> tuple[Tensor, State]:
        """Takes one step of [N, inputs] features. Returns [N, width] and the next state."""
        output, state = self.run(features[None], state)
        return output[0], state

    def unroll(self, features: Tensor, state: State, first: Tensor, real: Tensor) -> Tensor:
        """Runs padded sequences, and starts from a fresh state wherever an episode does.

        Args:
            features: [N, inputs], with a row for each true entry of `real`.
            state: The state from before each sequence, [B, width].
            first: Which steps start an episode, [T, B].
            real: Which steps are not padding, [T, B].

        Returns:
            The output for each row of `features`, [N, width].
        """
        # Each stretch of one episode gets a column of its own in a grid, so that one fused call
        # runs them all. A sequence's first stretch keeps its column, and the others follow.
        length, count = real.shape
        restarts = first & real
        restarts[0] = False  # There `state` is what the actor had, whether or not it is a start.
        times = torch.arange(length, device=real.device)[:, None].expand(length, count)
        stretch_start = (times * restarts).cummax(0).values
        own_column = torch.arange(count, device=real.device).expand(length, count)
        added_column = restarts.flatten().cumsum(0).view(length, count) + count - 1
        column = own_column.where(~restarts, added_column).gather(0, stretch_start)[real]
        row = (times - stretch_start)[real]

        added = int(restarts.sum())
        grid = features.new_zeros(int(row.max()) + 1, count + added, features.shape[1])
        fresh = self.initial_state(added)
        states = {name: torch.cat([state[name], fresh[name]]) for name in self._names}
        output, _ = self.run(grid.index_put((row, column), features), states)
        return output[row, column]

    def run(self, sequences: Tensor, state: State) -> tuple[Tensor, State]:
        """Runs [T, B, inputs] sequences that each lie within one episode."""
        # Torch's states have a leading axis for the layer.
        if "cell" not in self._names:
            output, hidden = self.cells(sequences, state["hidden"][None])
            return output, {"hidden": hidden[0]}
        output, (hidden, cell) = self.cells(sequences, (state["hidden"][None], state["cell"][None]))
        return output, {"hidden": hidden[0], "cell": cell[0]}
