"""Published weights are read where they arrived, and must be what safetensors would read."""

import numpy as np
import pytest
import safetensors.torch
import torch

from millpond import MillpondError
from millpond_core.data.weights import load_arrays
from millpond_core.tensors.weights import load_weights

WEIGHTS = {
    "matrix": torch.arange(6.0).view(2, 3),
    "count": torch.tensor(7),
    "flags": torch.tensor([True, False, True]),
    "half": torch.tensor([1.5, -2.0], dtype=torch.bfloat16),
    "none": torch.zeros(0, 4),
}


def arrived(data):
    return np.frombuffer(data, np.uint8).copy()


@pytest.mark.parametrize("padding", [0, 3])
def test_weights_are_the_same_whatever_the_length_of_the_header(padding):
    data = safetensors.torch.save(WEIGHTS)
    end = 8 + int.from_bytes(data[:8], "little")
    data = (end - 8 + padding).to_bytes(8, "little") + data[8:end] + b" " * padding + data[end:]
    torch.testing.assert_close(load_weights(arrived(data)), safetensors.torch.load(data))
    arrays = load_arrays(arrived(data))
    assert {name: each.tolist() for name, each in arrays.items()} == {
        name: each.tolist() for name, each in WEIGHTS.items()
    }
    assert all(each.flags.aligned and each.flags.writeable for each in arrays.values())


@pytest.mark.parametrize("load", [load_arrays, load_weights])
@pytest.mark.parametrize(
    "data",
    [b"", b"no weights at all", b"\2" + bytes(7) + b"[]", safetensors.torch.save(WEIGHTS)[:-2]],
    ids=["empty", "text", "list", "cut"],
)
def test_other_bytes_are_refused(load, data):
    with pytest.raises(MillpondError, match="not a safetensors file"):
        load(arrived(data))
