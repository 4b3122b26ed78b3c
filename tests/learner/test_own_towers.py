"""A user's MLPs as one operation each, against the same modules left alone."""

import pytest
import torch
from torch import nn

from millpond_core.policies.own_towers import fast_towers
from millpond_learner.fast_cpu.tower_operation import towers_as_operations


def mlp(activation=nn.Tanh, *after):
    torch.manual_seed(0)
    layers = nn.Linear(3, 8), activation(), nn.Linear(8, 8), activation(), nn.Linear(8, 2)
    return nn.Sequential(*layers, *after)


def changed(change):
    network = mlp()
    change(network)
    return network


def with_gradient_penalty(network, inputs):
    (slope,) = torch.autograd.grad(network(inputs).sum(), inputs, create_graph=True)
    return slope


def with_autocast(network, inputs):
    with torch.autocast("cpu"):
        return network(inputs).float()


def tied(network):
    network[2] = nn.Linear(8, 8)
    network[4] = nn.Linear(8, 8)
    network[4].weight = network[2].weight


NETWORKS = {
    "tanh": mlp,
    "relu, and more after": lambda: mlp(nn.ReLU, nn.ReLU(inplace=True), nn.Softplus()),
    "frozen": lambda: changed(lambda net: net[0].requires_grad_(False)),
    "tied": lambda: changed(tied),
    "mixed": lambda: changed(lambda net: net.__setitem__(3, nn.ReLU())),
    "one activation twice": lambda: changed(lambda net: net.__setitem__(3, net[1])),
    "no bias": lambda: changed(lambda net: net.__setitem__(2, nn.Linear(8, 8, bias=False))),
    "hook": lambda: changed(lambda net: net[3].register_forward_hook(lambda m, i, out: 2 * out)),
    "weight norm": lambda: changed(lambda net: nn.utils.parametrizations.weight_norm(net[4])),
}
USES = {
    "once": lambda network, inputs: network(inputs),
    "twice, strided": lambda network, inputs: network(inputs[::2]) * network(inputs[1::2]).mul_(3),
    "three axes": lambda network, inputs: network(inputs.view(2, 5, 3)),
    "vmap": lambda network, inputs: torch.vmap(network)(inputs.view(2, 5, 3)),
    "gradient penalty": with_gradient_penalty,
    "autocast": with_autocast,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", NETWORKS)
def test_outputs_and_gradients_are_the_modules_own(kind, use):
    network, inputs = NETWORKS[kind](), torch.randn(10, 3, requires_grad=True)
    wanted = [inputs, *(each for each in network.parameters() if each.requires_grad)]

    def run():
        output = USES[use](network, inputs)
        return output, torch.autograd.grad(output.sin().sum(), wanted, materialize_grads=True)

    with towers_as_operations(network):
        fused = run()
    torch.testing.assert_close(fused, run(), rtol=1e-4, atol=1e-5)


def test_a_plain_mlp_is_one_operation_but_only_inside_the_block():
    policy, inputs = nn.ModuleDict({"actor": mlp()}), torch.randn(4, 3)
    with towers_as_operations(policy):
        assert "Tower" in policy.actor(inputs).grad_fn.name()
    assert "Addmm" in policy.actor(inputs).grad_fn.name()


@pytest.mark.parametrize("use", ["once", "twice, strided", "three axes", "vmap", "autocast"])
@pytest.mark.parametrize("kind", NETWORKS)
@torch.no_grad()
def test_an_actor_gets_the_modules_own_outputs(kind, use):
    network, inputs = NETWORKS[kind](), torch.randn(10, 3, requires_grad=True)
    with fast_towers(network):
        fast = USES[use](network, inputs)
    torch.testing.assert_close(fast, USES[use](network, inputs), rtol=1e-4, atol=1e-5)


def test_an_actors_policy_may_turn_autograd_on():
    network, inputs = mlp(), torch.randn(10, 3, requires_grad=True)
    with fast_towers(network):
        fast = with_gradient_penalty(network, inputs)
    torch.testing.assert_close(fast, with_gradient_penalty(network, inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net[2].weight.data.mul_(2),
        lambda net: setattr(net[2].weight, "data", 2 * net[2].weight.data),
        lambda net: setattr(net[2].weight, "data", net[2].weight.data.T),
        lambda net: setattr(net[2], "weight", nn.Parameter(torch.randn(8, 8))),
        lambda net: net.__setitem__(2, nn.Linear(8, 8)),
        lambda net: net.append(nn.Softplus()),
        lambda net: net[1].register_forward_hook(lambda module, given, output: 2 * output),
    ],
)
def test_a_tower_may_be_changed_inside_the_block(change):
    network, inputs = mlp(), torch.randn(4, 3)
    with towers_as_operations(network):
        network(inputs)
        change(network)
        fused = network(inputs)
    torch.testing.assert_close(fused, network(inputs))
