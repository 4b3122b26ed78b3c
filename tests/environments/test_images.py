"""Which entries get a CNN, and which axes that takes for an image's sides."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from millpond import ConfigError
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import ActorCriticSettings
from millpond_core.policies.spaces.images import find_images
from millpond_core.policies.spaces.inputs import describe_inputs
from millpond_core.policies.spaces.supported import Spaces

TWO = spaces.Discrete(2)


def frames(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def settings(**keys):
    return ActorCriticSettings.parse({"cnn_features": 4, **keys}, "policy")


def first_convolutions_input(space, obs, **keys):
    policy = make_policy(settings(**keys), Spaces(space, TWO))
    convolution = next(each for each in policy.modules() if isinstance(each, torch.nn.Conv2d))
    seen = []
    convolution.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    policy.observe({"obs": torch.tensor(obs)})
    policy.act(torch.tensor(obs), {})
    return seen[0]


@pytest.mark.parametrize(
    ("space", "layout"),
    [
        (frames(210, 160, 3), "hwc"),
        (frames(3, 210, 160), "chw"),
        (frames(4, 84, 84), "chw"),
        (frames(84, 84), "hw"),
        (frames(7, 7, 3), "hwc"),
        (frames(7, 7, 20), "hwc"),
        (frames(8, 8, 119), "hwc"),
        (frames(119, 8, 8), "chw"),
        (frames(17, 19, 19), "chw"),
        (frames(2, 6, 7), "chw"),
        (frames(3, 3, 3), "hwc"),
        (frames(4, 40, 40, 3), "chwc"),
        (frames(4, 84, 84, 1), "chwc"),
        (frames(4, 7, 7, 20), "chwc"),
        (frames(3, 3, 210, 160), "cchw"),
        (frames(4, 4, 84, 84), "cchw"),
        (frames(96, 96, 3, 4), "hwcc"),
        (spaces.Box(0, 1, (4, 84, 84)), "chw"),
        (spaces.Box(0, 1, (84, 84)), "hw"),
        (spaces.Box(0, np.inf, (48, 64, 1)), "hwc"),
        (spaces.Box(0, 1, (12, 12, 5)), None),
        (spaces.Box(-np.inf, np.inf, (50, 64)), None),
        (frames(4, 128), None),
        (frames(128), None),
    ],
    ids=str,
)
def test_the_guess(space, layout):
    image = find_images(space, settings()).get(())
    assert (image and image.layout) == layout


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (2, 3, 0, 1)], ids=str)
def test_stacked_colour_frames_reach_the_cnn_alike_in_every_layout(order):
    stack = np.random.default_rng(0).integers(256, size=(2, 3, 9, 11), dtype=np.uint8)
    obs = stack.transpose(order)
    seen = first_convolutions_input(frames(*obs.shape), obs[None])
    torch.testing.assert_close(seen[0], torch.tensor(stack.reshape(6, 9, 11) / 255).float())


def test_each_channel_is_scaled_by_its_own_bound():
    high = np.broadcast_to(np.float32([255, 10, np.inf]), (32, 32, 3))
    obs = np.broadcast_to(np.float32([51, 5, 7]), (1, 32, 32, 3))
    seen = first_convolutions_input(spaces.Box(0, high), obs)
    assert seen[0, :, 0, 0].tolist() == pytest.approx([0.2, 0.5, 7])


def test_an_image_without_bounds_is_standardised_by_channel():
    obs = np.float32([[[[1000, 0]]], [[[1002, 8]]]]) * np.ones((1, 32, 32, 1), np.float32)
    seen = first_convolutions_input(spaces.Box(0, np.inf, (32, 32, 2)), obs, normalize_obs=True)
    torch.testing.assert_close(seen[:, :, 0, 0], torch.tensor([[-1.0, -1], [1, 1]]))


def test_the_mean_image_is_subtracted_pixel_by_pixel():
    obs = np.zeros((2, 32, 32, 1), np.uint8)
    obs[:, 0, 0, 0], obs[:, 0, 1, 0] = (200, 200), (10, 61)
    seen = first_convolutions_input(frames(32, 32, 1), obs, normalize_images=True)
    torch.testing.assert_close(seen[:, 0, 0, :3], torch.tensor([[0, -0.8, 0], [0, 0.8, 0]]))


def test_an_image_without_bounds_is_standardised_once_the_mean_image_is_gone():
    obs = np.float32([[[[1000], [0]]], [[[1004], [4]]]]).repeat(32, 1).repeat(16, 2)
    keys = {"normalize_obs": True, "normalize_images": True}
    seen = first_convolutions_input(spaces.Box(0, np.inf, (32, 32, 1)), obs, **keys)
    torch.testing.assert_close(seen[:, 0, 0, [0, 31]], torch.tensor([[-1.0, -1], [1, 1]]))


def test_a_camera_gets_a_network_of_a_size_that_can_be_published():
    policy = make_policy(settings(), Spaces(spaces.Box(0, 10, (480, 640, 4)), TWO))
    last = [each for each in policy.encoder.modules() if isinstance(each, torch.nn.Linear)]
    assert last[0].in_features == 64 * 14 * 19


def test_a_key_overrides_the_guess_and_the_reading_is_described():
    observation = spaces.Dict(
        head=spaces.Dict(eye=frames(4, 4, 9), map=frames(8, 8, 3)), board=spaces.Box(0, 1, (5, 6))
    )
    observation["n"] = TWO
    keys = settings(images={"head": {"eye": "FHW"}, "head.map": "flat", "board": "hw"})
    assert describe_inputs(Spaces(observation, TWO), keys) == {
        "obs.board": 'float32[5, 6], an image for a CNN ("hw": 5 x 6, 1 channel)',
        "obs.head.eye": 'uint8[4, 4, 9], an image for a CNN ("chw": 4 x 9, 4 channels)',
        "obs.head.map": "uint8[8, 8, 3], flat numbers",
        "obs.n": "int64[], one-hot",
    }
    seen = first_convolutions_input(frames(4, 4, 9), np.zeros((1, 4, 4, 9)), images={"obs": "chw"})
    assert seen.shape == (1, 4, 4, 9)


@pytest.mark.parametrize(
    ("images", "reason"),
    [
        ({"ob": "hwc"}, 'did you mean "obs"'),
        ({"obs": "hw"}, "must be a Box of 2 axes"),
        ({"obs": "xyz"}, "a letter for each axis"),
        ("hwc", "should give entries their layouts"),
    ],
)
def test_a_wrong_layout_is_refused(images, reason):
    with pytest.raises(ConfigError, match=reason):
        find_images(frames(8, 8, 3), settings(images=images))


def test_a_scale_and_convolutions_can_be_given():
    keys = {"image_scales": {"obs": [1, 2, 3]}, "convolutions": {"obs": [[5, 3, 2, 0]]}}
    seen = first_convolutions_input(frames(8, 8, 3), np.ones((1, 8, 8, 3)), **keys)
    assert seen[0, :, 0, 0].tolist() == [1, 2, 3]
    policy = make_policy(settings(**keys), Spaces(frames(8, 8, 3), TWO))
    shapes = [[*each.shape] for each in policy.encoder.parameters() if each.ndim > 1]
    assert shapes == [[5, 3, 3, 3], [4, 5 * 3 * 3]]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"image_scales": {"obs": [1, 2]}}, "2 numbers, but it has 3 channels"),
        ({"image_scales": {"obs": 1}, "encoder": "mlp"}, '"obs", which is no image'),
        ({"image_scales": 1}, "should give each image its own"),
        ({"convolutions": {"ob": []}}, 'did you mean "obs"'),
        ({"convolutions": {"obs": [[4, 9, 1, 0], [4, 1, 1, 1]]}}, 'leave nothing of "obs"'),
    ],
)
def test_a_wrong_scale_or_convolution_is_refused(keys, reason):
    with pytest.raises(ConfigError, match=reason):
        find_images(frames(8, 8, 3), settings(**keys))
