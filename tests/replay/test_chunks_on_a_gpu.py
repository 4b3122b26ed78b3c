"""Chunks whose fields are tensors on a GPU, against the same chunks as arrays."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from millpond import ChunkError, PathTable, WindowTable
from millpond_core.data.chunk import Chunk, Sparse
from millpond_core.data.tree import flatten
from millpond_core.tensors.transfer import bytes_of
from support import chunk, encoded

pytestmark = pytest.mark.cuda
WIDTH = 1001  # One observation is larger than all else that a chunk has.


class Downloads(TorchFunctionMode):
    """Notes the bytes of each result that a call on a GPU's tensors leaves on the host."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        on_host = isinstance(result, np.ndarray) or (torch.is_tensor(result) and not result.is_cuda)
        if on_host and any(torch.is_tensor(each) and each.is_cuda for each in args):
            self.sizes.append(result.nbytes)
        return result


def steps(number, dtype=torch.float32, device="cpu"):
    """Gives the columns and state of a writer's chunk, with an ending, a skip and a jump."""
    seen = torch.arange(number * 4, number * 4 + 5).view(5, 1, 1) + torch.arange(2).view(2, 1) * 50
    seen = seen.expand(5, 2, WIDTH).clone()
    following = seen[1:].clone()
    following[0, 1] = 99
    marks = {name: np.zeros((4, 2), bool) for name in ("terminated", "skip")}
    marks["terminated"][1, 0] = marks["skip"][2, 0] = True
    columns = {n: torch.as_tensor(c) for n, c in chunk(4, 2, start=8 * number, **marks).items()}
    columns |= {"obs": seen[:-1].to(dtype), "next_obs": following.to(dtype)}
    return {n: c.to(device) for n, c in columns.items()}, seen[0].to(dtype).to(device)


def assert_same(batch, expected):
    for path, column in flatten(dict(expected)).items():
        assert torch.equal(bytes_of(flatten(dict(batch))[path]).cpu(), bytes_of(column).cpu()), path
    assert torch.equal(bytes_of(batch.info.state).cpu(), bytes_of(expected.info.state).cpu())


def table_and_draw(kind, device):
    if kind == "paths":
        table = PathTable("t", 100, device=device)
        return table, lambda: table.sample(16, length=4)
    table = WindowTable("t", 100, window=2, stride="chunk", seed=0, device=device)
    return table, lambda: table.sample(64)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", ["paths", "windows"])
def test_no_observation_visits_the_host_on_its_way_through_a_table(kind, dtype):
    (table, draw), (plain, draw_plain) = table_and_draw(kind, "cuda"), table_and_draw(kind, "cpu")
    with Downloads() as downloads:
        for number in range(3):
            columns, state = steps(number, dtype, "cuda")
            table.write(columns, state=state)
        batch = draw()
    assert 0 < max(downloads.sizes) < WIDTH
    for number in range(3):
        columns, state = steps(number, dtype)
        plain.write(columns, state=state)
    assert_same(batch, draw_plain())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", ["paths", "windows"])
def test_a_writers_chunks_and_fields_may_be_in_any_place(kind, device):
    (table, draw), (plain, draw_plain) = table_and_draw(kind, device), table_and_draw(kind, "cpu")
    for number, moved in enumerate([["obs"], ["next_obs", "reward"], ["obs", "next_obs"], []]):
        columns, state = steps(number)
        plain.write(columns, state=state)
        table.write(columns | {name: columns[name].cuda() for name in moved}, state=state.cuda())
    assert_same(draw(), draw_plain())


def test_what_the_server_reads_comes_in_one_download_and_the_rest_on_demand():
    columns, state = steps(0, device="cuda")
    columns["raw_reward"] = columns.pop("next_obs")[..., 0]
    with Downloads() as downloads:
        made = Chunk.of(columns, state, priority=torch.ones(4, 2, device="cuda"))
    assert len(downloads.sizes) == 1
    assert {path for path, each in made.columns.items() if torch.is_tensor(each)} == {
        ("id",),
        ("obs",),
    }
    assert encoded(Chunk.of(*steps(0, device="cuda"))) == encoded(Chunk.of(*steps(0)))


def test_tensors_that_are_given_directly_are_checked_as_arrays_are():
    columns = flatten(steps(0, device="cuda")[0])
    values = columns.pop(("next_obs",))[-1]

    def made(listed, **changes):
        sparse = {("next_obs",): Sparse(torch.tensor(listed, device="cuda"), values)}
        return Chunk(columns | flatten(changes), sparse, {}, None)

    assert made([6, 7]).sparse["next_obs",].values.is_cuda
    with pytest.raises(ChunkError, match="rising steps that end in the last row"):
        made([5, 7])
    with pytest.raises(ChunkError, match="one int64 step for each of its values"):
        made([5, 6, 7])
    with pytest.raises(ChunkError, match="is nan, not a finite float32"):
        made([6, 7], reward=torch.full((4, 2), torch.nan, device="cuda"))
    with pytest.raises(ChunkError, match=r'"id" has shape \[3, 2\]'):
        made([6, 7], id=columns["id",][:3])
    with pytest.raises(ChunkError, match='"id" is not an array'):
        made([6, 7], id=columns["id",].to(torch.float8_e5m2))
