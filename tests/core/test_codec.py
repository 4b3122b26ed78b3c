import numpy as np
import pytest
import torch

from millpond import ChunkError, Field
from millpond_core.data.arrays import DTYPES, to_numpy, widen_bfloat16
from millpond_core.data.chunk import Chunk
from millpond_core.data.spec import Spec
from millpond_core.proto import replay_pb2 as pb
from millpond_core.tensors.convert import to_tensor
from millpond_core.wire import codec
from support import chunk, encoded, lane


def test_every_dtype_comes_back_bit_for_bit_and_nested(serve):
    rng = np.random.default_rng(0)
    given = {
        name: rng.integers(0, 2 if name == "bool" else 256, (5, 1, 3 * dtype.itemsize), np.uint8)
        for name, dtype in DTYPES.items()
    }
    tensors = {name: to_tensor(bits.view(DTYPES[name])) for name, bits in given.items()}
    client = serve()
    with client.writer("paths") as writer:
        writer.write(chunk(5, deep={"a.b": tensors, "empty": np.zeros((5, 1, 0, 2))}))
    batch = next(client.sample("paths", 5))
    for name, bits in given.items():
        assert batch["deep"]["a.b"][name].dtype == getattr(torch, name)
        assert to_numpy(batch["deep"]["a.b"][name]).tobytes() == bits.tobytes()
    assert batch["deep"]["empty"].shape == (5, 0, 2)


def test_strided_read_only_big_endian_and_tracked_inputs_are_read_as_they_look(serve):
    client = serve()
    with client.writer("paths") as writer:
        odd = {
            "strided": np.arange(6).reshape(3, 2).T[..., None][:, :1],
            "broadcast": np.broadcast_to(np.float32(7), (2, 1, 2)),
            "big": lane(1, 256).astype(">i4"),
            "tracked": torch.ones(2, 1, requires_grad=True) * 3,
        }
        writer.write(chunk(2, **odd))
    batch = next(client.sample("paths", 2))
    assert [batch[name].tolist() for name in odd] == [[[0], [1]], [[7, 7]] * 2, [1, 256], [3, 3]]


def test_next_obs_travels_only_where_it_differs():
    obs = np.random.default_rng(0).random((32, 4, 100))
    next_obs = np.roll(obs, -1, axis=0)
    next_obs[10, 2] = -1
    envelope, payload = encoded(Chunk.of(chunk(32, 4, obs=obs, next_obs=next_obs)))
    assert len(payload) < 1.1 * obs.nbytes
    decoded = codec.decode_chunk(envelope, np.frombuffer(payload, np.uint8), None)
    assert decoded.sparse["next_obs",].steps.tolist() == [42, 124, 125, 126, 127]


def test_next_obs_is_compared_by_its_bits(serve):
    client = serve()
    with client.writer("paths") as writer:
        writer.write(chunk(3, x=lane(1.0, 0.0, np.nan), next_x=lane(-0.0, np.nan, 5.0)))
    next_x = next(client.sample("paths", 3))["next_x"].numpy()
    assert next_x.tobytes() == np.array([-0.0, np.nan, 5.0]).tobytes()


def test_a_next_field_unlike_its_base_is_an_ordinary_field(serve):
    client = serve()
    fields = {"x": lane(1, 2), "next_x": lane(2, 3), "next_next_x": lane(3, 4), "y": lane(1, 2)}
    with client.writer("paths") as writer:
        writer.write(chunk(2, **fields, next_y=lane(2.5, 3.5)))
    batch = next(client.sample("paths", 2))
    assert batch["next_next_x"].tolist() == [3, 4]
    assert batch["next_y"].tolist() == [2.5, 3.5]


def test_the_fingerprint_ignores_key_order_and_nothing_else():
    a, b = Field("float32", [3]), Field(np.int64)
    fingerprint = Spec.declare({"a": a, "b": b}, None).fingerprint
    assert Spec.declare({"b": b, "a": a}, None).fingerprint == fingerprint
    assert Spec.declare({"a": b, "b": a}, None).fingerprint != fingerprint
    assert Spec.declare({"a": a, "b": b}, a).fingerprint != fingerprint


def test_a_damaged_envelope_is_decoded_or_refused_cleanly():
    rng = np.random.default_rng(1)
    obs = rng.random((4, 2, 3))
    good = Chunk.of(chunk(4, 2, obs=obs, next_obs=obs + 1), state=np.zeros((2, 5)))
    envelope, payload = encoded(good)
    refused = 0
    for _ in range(2000):
        damaged = pb.Envelope.FromString(envelope.SerializeToString())
        field = [*damaged.fields, *damaged.state][rng.integers(len(damaged.fields) + 1)]
        number = int(rng.choice([0, 1, 2, 3, 64, 128, 2**31, 2**62]))
        match rng.integers(6):
            case 0:
                field.offset = number
            case 1:
                field.shape[rng.integers(len(field.shape))] = number
            case 2:
                field.dtype = rng.choice([*DTYPES, "object"])
            case 3:
                field.encoding = rng.integers(3)
            case 4:
                field.listed = number
            case 5:
                field.path[:] = rng.choice(["obs", "reward", "skip", "ticks"], rng.integers(3))
        try:
            codec.decode_chunk(damaged, np.frombuffer(payload, np.uint8), None)
        except ChunkError:
            refused += 1
    assert 500 < refused < 2000


@pytest.mark.parametrize("offset", [1 << 20, 2**63 - 64, 2**64 - 64])
def test_an_array_beyond_the_payload_is_refused_by_name(offset):
    envelope, payload = encoded(Chunk.of(chunk(4, 2, obs=np.zeros((4, 2, 30)))))
    envelope = pb.Envelope.FromString(envelope.SerializeToString())
    next(each for each in envelope.fields if each.path == ["obs"]).offset = offset
    with pytest.raises(ChunkError, match=f'"obs" ends at byte {offset + 4 * 2 * 30 * 8}'):
        codec.decode_chunk(envelope, np.frombuffer(payload, np.uint8), None)


def test_the_largest_rewards_pass_and_those_beyond_them_do_not():
    most = np.finfo(np.float32).max
    assert Chunk.of(chunk(2, reward=np.float32([[most], [-most]])))["reward"][1] == -most
    for wrong in (np.inf, -np.inf, np.nan, -np.nan):
        with pytest.raises(ChunkError, match=r'"reward" at step 1 of lane 0 .* not a finite'):
            Chunk.of(chunk(2, reward=np.float32([[most], [wrong]])))


@pytest.mark.parametrize("seed", range(3))
def test_the_quick_check_of_rewards_and_flags_agrees_with_numpy(seed):
    rng = np.random.default_rng(seed)
    for _ in range(300):
        top = rng.choice([0x00, 0x3F, 0x7E, 0x7F, 0xFE, 0xFF], (2, 1)).astype(np.uint32) << 24
        reward = (top | rng.integers(1 << 24, size=(2, 1), dtype=np.uint32)).view(np.float32)
        flags = rng.choice([0, 1, 1, 2, 255], (2, 1)).astype(np.uint8)
        try:
            Chunk.of(chunk(2, reward=reward, terminated=flags.view(bool)))
            accepted = True
        except ChunkError:
            accepted = False
        assert accepted == (np.isfinite(reward).all() and flags.max() <= 1)


def test_bfloat16_is_widened_as_torch_widens_it():
    every = np.arange(1 << 16, dtype=np.uint16).view(DTYPES["bfloat16"])
    assert widen_bfloat16(every).tobytes() == to_tensor(every).float().numpy().tobytes()
