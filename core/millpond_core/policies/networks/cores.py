"""The recurrent core, which gives a policy memory."""

import torch
from torch import Tensor, nn

State = dict[str, Tensor]


class Core(nn.Module):
    """A GRU or an LSTM of one layer, whose state is zeros at the start of each episode."""

    static = True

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

    def unroll(self, features: Tensor, state: State, first: Tensor) -> Tensor:
        """Runs sequences, and starts from a fresh state wherever an episode does.

        Args:
            features: [T, B, inputs].
            state: The state from before each sequence, [B, width].
            first: Which steps start an episode, [T, B].

        Returns:
            The output of each step, [T, B, width].
        """
        weights = list(self.cells.parameters())
        parts = [state[name] for name in self._names]
        goes_on = (~first).to(features.dtype)[..., None].unbind()
        outputs = []
        for t, inputs in enumerate(features.unbind()):
            if t > 0:  # The first state is what the actor had, whether or not it was a start.
                parts = [each * goes_on[t] for each in parts]
            if "cell" in self._names:
                parts = [*torch.lstm_cell(inputs, parts, *weights)]
            else:
                parts = [torch.gru_cell(inputs, parts[0], *weights)]
            outputs.append(parts[0])
        return torch.stack(outputs)

    def run(self, sequences: Tensor, state: State) -> tuple[Tensor, State]:
        """Runs [T, B, inputs] sequences that each lie within one episode."""
        # Torch's states have a leading axis for the layer.
        if "cell" not in self._names:
            output, hidden = self.cells(sequences, state["hidden"][None])
            return output, {"hidden": hidden[0]}
        output, (hidden, cell) = self.cells(sequences, (state["hidden"][None], state["cell"][None]))
        return output, {"hidden": hidden[0], "cell": cell[0]}
