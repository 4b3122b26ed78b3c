"""The MLPs of the built-in policies, against the same arithmetic in NumPy."""

import numpy as np
import pytest
import torch

from millpond_core.policies.networks.mlp import mlp
from millpond_core.policies.settings import NetworkSettings


class ByHand:
    """Applies a mlp's weights in their order, as each layer is asked for."""

    def __init__(self, norm, **keys):
        settings = NetworkSettings(hidden=(4, 4, 6), activation="relu", norm=norm, **keys)
        self.mlp, self._has_norm = mlp(3, 2, settings, gain=1.0), norm
        for each in self.mlp.parameters():
            torch.nn.init.normal_(each, generator=torch.Generator().manual_seed(each.numel()))
        self.weights = [each.detach().double().numpy() for each in self.mlp.parameters()]

    def linear(self, x, width):
        weight, bias = self.weights.pop(0), self.weights.pop(0)
        assert len(bias) == width
        return x @ weight.T + bias

    def norm(self, x):
        if not self._has_norm:
            return x
        standard = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return standard * self.weights.pop(0) + self.weights.pop(0)

    def block(self, x):
        width = x.shape[1]
        return x + self.linear(self.linear(self.norm(x), 4 * width).clip(0), width)

    def check(self, expected):
        assert not self.weights
        np.testing.assert_allclose(self.mlp(torch.tensor(X).float()).detach(), expected, 1e-3)


X = np.random.default_rng(0).normal(size=(5, 3))


@pytest.mark.parametrize("norm", [False, True])
def test_a_plain_layer_is_normalised_before_its_activation(norm):
    by_hand, x = ByHand(norm), X
    for width in (4, 4, 6):
        x = by_hand.norm(by_hand.linear(x, width)).clip(0)
    by_hand.check(by_hand.linear(x, 2))


@pytest.mark.parametrize("norm", [False, True])
def test_blocks_add_to_their_input_with_a_layer_wherever_the_width_changes(norm):
    by_hand = ByHand(norm, blocks=True)
    x = by_hand.block(by_hand.block(by_hand.linear(X, 4)))
    x = by_hand.block(by_hand.linear(x, 6))
    by_hand.check(by_hand.linear(by_hand.norm(x), 2))
