"""The layers that run on NumPy arrays, against torch's."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from millpond_core.policies.encoders import Encoder
from millpond_core.policies.fast_features import features_of
from millpond_core.policies.fast_layers import Layers, product
from millpond_core.policies.networks import tower
from millpond_core.policies.settings import NetworkSettings


def test_tanh_is_within_a_millionth_everywhere_and_keeps_what_is_not_a_number():
    identity = nn.Sequential(nn.Linear(1, 1), nn.Tanh(), nn.Linear(1, 1))
    for layer in identity[::2]:
        nn.init.ones_(layer.weight)
        nn.init.zeros_(layer.bias)
    inputs = np.float32([*np.linspace(-12, 12, 200_001), 1e-20, 3e38, np.inf, -np.inf, np.nan])
    found = Layers.of(identity).forward(inputs[:, None])[:, 0]
    np.testing.assert_allclose(found, np.tanh(inputs.astype(np.float64)), rtol=1e-6, atol=1e-30)
    assert np.nanmax(abs(found)) <= 1


@pytest.mark.parametrize("activation", ["tanh", "relu", "elu"])
@pytest.mark.parametrize("hidden", [(), (5,), (33, 17)])
def test_a_tower_gives_torchs_output_also_after_its_weights_have_changed(activation, hidden):
    torch.manual_seed(0)
    modules = tower(3, 2, NetworkSettings(hidden=hidden, activation=activation), gain=1.0)
    layers, inputs = Layers.of(modules), 3 * torch.randn(50, 3)
    inputs[7, 1] = torch.nan
    modules.load_state_dict({name: torch.randn_like(w) for name, w in modules.state_dict().items()})
    expected = modules(inputs).detach().numpy()
    np.testing.assert_allclose(layers.forward(inputs.numpy()), expected, rtol=1e-4, atol=1e-4)
    assert np.isnan(expected[7]).all()


def test_a_product_on_several_threads_is_the_same():
    left, right = np.random.default_rng(0).standard_normal((2, 300, 40), np.float32)
    out = np.empty((40, 40), np.float32)
    torch.set_num_threads(2)
    try:
        product(left.T, right, out)
    finally:
        torch.set_num_threads(1)
    np.testing.assert_allclose(out, left.T @ right, atol=1e-4)


@pytest.mark.parametrize("normalize_obs", [False, True])
@pytest.mark.parametrize(
    "space",
    [spaces.Box(-9, 9, (3,), np.float64), spaces.Box(-9, 9, (), np.int32), spaces.Discrete(4)],
    ids=str,
)
def test_features_are_the_encoders_also_after_its_moments_have_moved(space, normalize_obs):
    encoder = Encoder(space, NetworkSettings(normalize_obs=normalize_obs))
    features = features_of(encoder)
    space.seed(0)
    obs = np.array([space.sample() for _ in range(20)])
    encoder.observe(torch.tensor(obs))
    if obs.dtype.kind == "f":
        obs[:3, 0] = np.nan, np.inf, -1e6
    np.testing.assert_allclose(features(obs), encoder(torch.tensor(obs)), rtol=1e-5)
