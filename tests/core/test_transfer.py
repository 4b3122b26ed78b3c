"""Copies between host and device, and how many of them a table makes."""

import numpy as np
import pytest
import torch

from millpond import PathTable, WindowTable
from millpond_core.data.arrays import DTYPES, to_numpy
from millpond_core.tensors import convert, transfer
from millpond_replay.tables.rows import device as device_rows
from numbered import Numbered
from support import DEVICES, PRETEND_GPU, TORCH_DEVICES, eventually, table_status

ON_A_GPU = DEVICES[1:]


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("ahead", [False, True])
def test_every_dtype_goes_there_and_back(device, ahead):
    bits = np.random.default_rng(0).integers(2, size=16 * 6, dtype=np.uint8)
    arrays = [bits.view(dtype)[:6].reshape(2, 3).T for dtype in DTYPES.values()]
    arrays += [np.zeros((3, 0)), np.array([7], np.int16)]
    tensors = transfer.upload(arrays, torch.device(device), ahead)
    assert len({each.untyped_storage().data_ptr() for each in tensors}) == 1
    for array, tensor, back in zip(arrays, tensors, transfer.download(tensors), strict=True):
        assert array.tobytes() == to_numpy(tensor).tobytes() == back.tobytes()
        assert (back.shape, back.dtype, back.flags.aligned) == (array.shape, array.dtype, True)


@pytest.mark.parametrize("device", ON_A_GPU)
@pytest.mark.parametrize("kind", [PathTable, WindowTable])
def test_a_chunk_is_one_copy_to_the_device_and_a_batch_one_back(kind, device, serve, monkeypatch):
    up, down = [], []
    monkeypatch.setattr(
        device_rows, "upload", lambda *given: up.append(1) or transfer.upload(*given)
    )
    monkeypatch.setattr(
        convert, "download", lambda t: (t and down.append(1)) or transfer.download(t)
    )
    client, source = serve(kind("t", 1000, device=device)), Numbered(4)
    with client.writer("t") as writer:
        for _ in range(3):
            writer.write(source.chunk(20), state=np.ones((4, 2)))
    assert (len(up), len(down)) == (3, 0)
    client.sample("t", 16, prefetch=5)
    eventually(lambda: len(down) == 5)
    client.publish({"w": torch.zeros(1)})  # it waits its turn behind the table's work
    assert (len(down), table_status(client, "t")["samplers"]) == (5, 1)


@pytest.mark.cuda
def test_inserts_and_draws_never_wait_for_the_gpu():
    table, source = WindowTable("t", 1000, window=4, alpha=0.5, device="cuda"), Numbered(4)
    table.write(source.chunk(20))
    torch.cuda.set_sync_debug_mode("error")
    try:
        table.write(source.chunk(20))
        batch = table.sample(32)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert batch["obs"][..., 0].equal(batch["id"])


@pytest.mark.cuda
def test_a_batch_that_was_copied_ahead_is_whole_while_the_gpu_is_busy(serve):
    side = 64 if PRETEND_GPU else 4096
    client, work = serve(), torch.ones(side, side, device="cuda")
    with client.writer("paths") as writer:
        writer.write(Numbered(8, width=4096).chunk(256))
    with client.sample("paths", 128, device="cuda") as batches:
        for _ in range(16):
            work @ work
            batch = next(batches)
            assert (batch["obs"] == batch["id"][:, None]).all()
