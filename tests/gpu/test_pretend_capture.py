"""The pretend GPU captures and replays CUDA graphs by the rules that an H100 was seen to keep."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import distributed, nn
from torch.distributions import Beta, Categorical, MultivariateNormal, Normal
from torch.nn import functional

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("machine")]

NOT_PERMITTED = "operation not permitted when stream is capturing"
NOT_PINNED = "Cannot copy between CPU and CUDA tensors"
EARLIER_ERROR = "previous error during capture"
UNCHECKED = {"validate_args": False}

# Each of these takes the `given` fixture.
READS = {
    "item": lambda g: g.x.max().item(),
    "bool": lambda g: bool(g.mask.all()),
    "tolist": lambda g: g.x.tolist(),
    "a tensor from a list of tensors": lambda g: torch.tensor([g.x.sum()]),
    "nonzero": lambda g: g.x.nonzero(),
    "a mask as an index": lambda g: g.x[g.mask],
    "one element as an index": lambda g: g.x[g.rows[1]],
    "a checked Normal": lambda g: Normal(g.x, g.x),
    "a checked Categorical": lambda g: Categorical(logits=g.x),
    "Normal.sample": lambda g: Normal(g.x, g.x, **UNCHECKED).sample(),
    "MultivariateNormal": lambda g: MultivariateNormal(g.x, g.x[0].diag(), **UNCHECKED),
    "one_hot with no size": lambda g: functional.one_hot(g.rows),
    "repeats from a tensor": lambda g: g.rows.repeat_interleave(g.rows),
    "unique": lambda g: g.rows.unique(),
    "a blocking copy to pinned memory": lambda g: g.pinned.copy_(g.x[0]),
}
COPIES = {
    "a number put in rows": lambda g: g.x.__setitem__(g.rows, 2),
    "a number put in one element": lambda g: g.x.__setitem__((1, 1), 2),
    "a list as an index": lambda g: g.x[[2, 0]],
    "tensor": lambda g: torch.tensor([2.0], device="cuda"),
    "as_tensor": lambda g: torch.as_tensor(2.0, device="cuda"),
    "an upload": lambda g: g.host.to("cuda"),
    "a Normal with a plain deviation": lambda g: Normal(g.x, 2.0, **UNCHECKED),
    "bincount": lambda g: g.rows.bincount(minlength=3),
}
ACCEPTED = {
    "a number put under a mask": lambda g: g.x.__setitem__(g.mask, 2),
    "a number put in a row": lambda g: g.x.__setitem__(1, 2),
    "a tensor as an index": lambda g: g.x[g.rows],
    "a pinned upload": lambda g: g.pinned.to("cuda", non_blocking=True),
    "a pinned download": lambda g: g.pinned.copy_(g.x[1], non_blocking=True),
    "a host scalar": lambda g: g.x * g.host[1],
    "a number to a power": lambda g: 0.9**g.x,
    "where with numbers": lambda g: torch.where(g.mask, 2.0, 3.0),
    "factories": lambda g: torch.arange(3, device="cuda") * torch.full((3,), 0.5, device="cuda"),
    "Normal.rsample": lambda g: Normal(g.x, g.x, **UNCHECKED).rsample(),
    "Beta.rsample": lambda g: Beta(g.x, g.x, **UNCHECKED).rsample(),
    "Categorical.sample": lambda g: Categorical(logits=g.x, **UNCHECKED).sample(),
    "multinomial": lambda g: g.x.multinomial(1),
    "randperm": lambda g: torch.randperm(50, device="cuda"),
    "randint": lambda g: (
        torch.randint(2, 90, (9,), device="cuda") + torch.randint_like(g.rows, 9)[0]
    ),
    "one_hot with a size": lambda g: functional.one_hot(g.rows, 3),
    "sort, cumsum and topk": lambda g: g.x.sort(0).values.cumsum(0).topk(2).values,
    "scatter_add": lambda g: g.x.scatter_add(1, g.rows.expand(3, 3), g.x),
    "cross_entropy": lambda g: functional.cross_entropy(g.x, g.rows),
    "whole division": lambda g: g.rows // (g.rows + 1),
    "an empty out": lambda g: torch.add(g.x, 1, out=g.x.new_empty(0)),
    "changes to views": lambda g: g.x.t()[1:].mul_(2).unsqueeze_(0),
    "foreach": lambda g: torch._foreach_mul_([g.x[0], g.x[2]], 3),
}
NETWORKS = {
    "LSTM": lambda: nn.LSTM(3, 5),
    "GRU": lambda: nn.GRU(3, 5),
    "GRUCell": lambda: nn.GRUCell(3, 5),
    "norms": lambda: nn.Sequential(nn.BatchNorm1d(3), nn.LayerNorm(3), nn.RMSNorm(3), nn.Dropout()),
    "Embedding": lambda: nn.Embedding(3, 5),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 5)),
    "attention": lambda: nn.TransformerEncoderLayer(3, 1, 5),
}


def make_given():
    torch.manual_seed(0)
    x, host = torch.rand(3, 3, device="cuda") + 0.2, torch.tensor([1.0, 2.0, 3.0])
    rows = torch.tensor([2, 0, 1], device="cuda")
    return SimpleNamespace(x=x, mask=x > 0.7, rows=rows, host=host, pinned=host.pin_memory())


@pytest.fixture
def given():
    yield make_given()
    torch.cuda.set_stream(torch.cuda.default_stream())


@contextmanager
def capturing(**options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(**options)
        try:
            yield graph
        finally:
            graph.capture_end()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def trainer(network, given, kind=torch.optim.Adam):
    rate = torch.tensor(0.01, device="cuda")
    optimizer = kind(network.parameters(), rate, fused=True, capturable=True)
    inputs = given.rows if isinstance(network, nn.Embedding) else given.x

    def step():
        optimizer.zero_grad()
        network(inputs)[0].sin().sum().backward()
        nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        optimizer.step()

    return optimizer, step


@pytest.mark.parametrize("name", READS | COPIES)
def test_what_a_capture_refuses_waits_in_eager_code(name, given, machine):
    machine.waits = []
    (READS | COPIES)[name](given)
    assert machine.waits


@pytest.mark.parametrize("name", READS)
def test_a_read_ruins_the_capture_the_stream_and_the_generator(name, given):
    with (
        pytest.raises(RuntimeError, match=EARLIER_ERROR),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(RuntimeError, match=NOT_PERMITTED),
    ):
        READS[name](given)
    assert torch.cuda.current_stream() != torch.cuda.default_stream()
    assert not torch.cuda.is_current_stream_capturing()
    with pytest.raises(RuntimeError, match="outside graph capture"):
        torch.rand(2, device="cuda")
    with capturing():
        given.x.neg()
    torch.rand(2, device="cuda")


@pytest.mark.parametrize("name", COPIES)
def test_an_unpinned_copy_is_refused_and_does_no_harm(name, given):
    with pytest.raises(RuntimeError, match=NOT_PINNED), torch.cuda.graph(torch.cuda.CUDAGraph()):
        COPIES[name](given)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.rand(2, device="cuda")


def test_two_refusals_do_not_wait_in_eager_code(given, machine):
    layer = nn.Linear(3, 3).cuda()
    layer(given.x).sum().backward()
    step = torch.optim.Adam(layer.parameters(), fused=True).step
    refused = {NOT_PINNED: lambda: given.host.cuda(non_blocking=True), "capturable is False": step}
    machine.waits = []
    for message, work in refused.items():
        work()
        with pytest.raises(RuntimeError, match=message), capturing():
            work()
    assert machine.waits == []


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ACCEPTED)
def test_a_replay_does_what_eager_code_does(name, mode, machine):
    with mode():
        eager, untouched, given = make_given(), make_given(), make_given()
        machine.waits = []
        expected = [ACCEPTED[name](eager) for _ in range(2)][-1]
        assert machine.waits == []
        make_given()
        with capturing() as graph:
            result = ACCEPTED[name](given)
    assert_same(vars(given), vars(untouched))
    graph.replay()
    graph.replay()
    assert_same([result, vars(given)], [expected, vars(eager)])


@pytest.mark.parametrize("name", NETWORKS)
def test_a_graph_trains_as_eager_code_does(name, given, machine):
    def trained(in_a_graph):
        torch.manual_seed(1)
        network = NETWORKS[name]().cuda()
        _, step = trainer(network, given)
        machine.waits = []
        step()
        if in_a_graph:
            with capturing() as graph:
                step()
            step = graph.replay
        step()
        step()
        assert machine.waits == []
        return network.state_dict()

    assert_same(trained(in_a_graph=True), trained(in_a_graph=False))


def test_a_replay_skips_the_step_if_found_inf_is_set(given):
    layer = nn.Linear(3, 3).cuda()
    optimizer, step = trainer(layer, given, torch.optim.AdamW)
    optimizer.found_inf, optimizer.grad_scale = torch.ones((), device="cuda"), None
    step()
    before = copy.deepcopy(layer.weight)
    with capturing() as graph:
        step()
    graph.replay()
    assert layer.weight.equal(before)
    optimizer.found_inf.zero_()
    graph.replay()
    assert not layer.weight.equal(before)


def test_a_replay_keeps_to_its_memory_and_to_the_hosts_values_at_capture():
    x, scale, ran = torch.ones(2, device="cuda"), torch.tensor(2.0), []
    memory, pinned = x.detach(), torch.zeros(2, pin_memory=True)
    with capturing() as graph:
        ran.append(torch.cuda.is_current_stream_capturing())
        result = x * scale.add_(1) * len(ran) + pinned.cuda(non_blocking=True)
    assert result.isnan().all()
    x.data = torch.zeros(2, device="cuda")
    memory.fill_(5), scale.fill_(7), pinned.fill_(100)
    graph.replay()
    assert (result.tolist(), scale.item(), ran) == ([115, 115], 7, [True])


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_a_step_is_split_around_an_all_reduce(name, given):
    network = NETWORKS[name]().cuda()
    weights, first, second = [*network.parameters()], torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()

    def gradients(between):
        output = network(given.x)[0]
        mean = output.detach().mean()
        between()
        return mean, torch.autograd.grad((output - mean).square().sum(), weights)

    with torch.cuda.stream(torch.cuda.Stream()):
        first.capture_begin(torch.cuda.graph_pool_handle())
        mean, found = gradients(lambda: (first.capture_end(), second.capture_begin(first.pool())))
        second.capture_end()
    given.x.mul_(2)
    first.replay()
    options = distributed.ProcessGroupGloo._Options()
    options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    distributed.ProcessGroupGloo(distributed.HashStore(), 0, 1, options).allreduce([mean]).wait()
    second.replay()
    assert_same((mean, found), gradients(lambda: None))
    assert first.pool() == second.pool()


def test_a_graph_needs_a_side_stream_and_a_successful_capture(machine):
    graph = torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="non-default stream"):
        graph.capture_begin()
    machine.fails_to_capture = True
    with pytest.raises(RuntimeError, match=EARLIER_ERROR), capturing() as graph:
        torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()


def test_another_threads_upload_fails_only_beside_a_global_capture(given):
    def upload():
        with ThreadPoolExecutor() as pool:
            return pool.submit(lambda: given.pinned.cuda(non_blocking=True)).result()

    with capturing(capture_error_mode="thread_local"):
        uploaded = upload()
    assert uploaded.tolist() == [1, 2, 3]
    with (
        pytest.raises(RuntimeError, match=EARLIER_ERROR),
        capturing(),
        pytest.raises(RuntimeError, match=NOT_PERMITTED),
    ):
        upload()


def test_each_card_draws_from_its_own_generator():
    def draw(card):
        x = torch.rand(9, device=card)
        return (torch.randn_like(x) + functional.dropout(x)).tolist()

    torch.manual_seed(3)
    host = torch.get_rng_state()
    with torch.random.fork_rng(devices=[0]):
        first = draw("cuda:0")
        assert torch.get_rng_state().equal(host)
    assert draw("cuda:0") == first == draw("cuda:1") != draw("cuda:0")


@pytest.mark.parametrize("make", [nn.Linear, nn.GRU, nn.LSTM])
def test_autocast_acts_on_cards_alone_and_is_replayed(make, given):
    network = make(3, 3).cuda()

    def forward():
        with torch.autocast("cuda", dtype=torch.bfloat16, cache_enabled=False):
            assert (given.x @ given.x).dtype == torch.bfloat16
            assert (given.host[None] @ given.host[:, None]).dtype == torch.float32
            return network(given.x)[0]

    with capturing() as graph:
        result = forward()
    next(network.parameters()).data.add_(1)
    graph.replay()
    assert_same(result, forward())


def test_a_device_context_makes_tensors_on_its_card():
    with torch.device("cuda:1"):
        made = [torch.zeros(3), torch.tensor([1]), nn.Linear(2, 2).weight]
    assert {str(each.device) for each in made} == {"cuda:1"}
    assert torch.zeros(3).is_cpu


@pytest.mark.parametrize("backward", [torch.autograd.grad, torch.autograd.backward])
def test_a_backward_pass_and_its_hooks_are_on_the_card(backward):
    x, seen = torch.ones(3, device="cuda:1", requires_grad=True), []
    with capturing() as graph:
        doubled = x * 2
        doubled.register_hook(lambda grad: seen.append(grad + torch.ones(3, device=grad.device)))
        found = backward(doubled[1:].sum(), inputs=[x]) or [x.grad]
    graph.replay()
    assert {str(each.device) for each in (*found, *seen)} == {"cuda:1"}
    assert (found[0].tolist(), seen[0].tolist()) == ([0, 2, 2], [1, 2, 2])


def test_calls_replays_and_events_are_counted(given, machine):
    with capturing() as graph:
        given.x.add_(1).mul_(2)
    assert machine.calls is None
    x, event, replays = given.x, torch.cuda.Event(), machine.replays
    machine.calls, machine.waits = [], []
    assert (x.shape, x.ndim, len(x), x.size(0), x.device.type) == ((3, 3), 2, 3, 3, "cuda")
    x.neg()
    graph.replay()
    event.record()
    assert event.query()
    assert (machine.calls, machine.waits) == (["neg", "replay", "record", "query"], [])
    event.synchronize()
    assert (machine.waits, machine.replays) == (["synchronize"], replays + 1)


@pytest.mark.parametrize(("non_blocking", "waits"), [(True, 0), (False, 1)])
def test_one_call_uploads_tensors_of_mixed_types(non_blocking, waits, machine):
    targets = [torch.zeros(2, device="cuda"), torch.zeros(1, dtype=torch.int64, device="cuda")]
    sources = [torch.ones(2, dtype=torch.uint8), torch.tensor([7])]
    machine.waits = []
    torch._foreach_copy_(targets, sources, non_blocking=non_blocking)
    assert len(machine.waits) == waits
    assert [(each.is_cuda, each.tolist()) for each in targets] == [(True, [1, 1]), (True, [7])]
    assert all(each.is_cpu for each in sources)
