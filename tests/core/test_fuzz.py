"""The chunk decoder, on messages with random changes. What it lets through must be storable."""

import random

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from millpond import ChunkError, PathTable, WindowTable
from millpond_core.data.chunk import Chunk
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.limits import Limits
from millpond_core.wire import codec
from numbered import Numbered
from support import encoded, store_of

NUMBERS = [0, 1, 2, 3, 5, 64, 2**31, 2**40, 2**64 - 1]
NAMES = ["", "obs", "next_obs", "skip", "reward", "ticks", "censored", "terminated", "next_id"]


def spoiled(envelope, payload, chance):
    descriptors, payload = bytearray(envelope.SerializeToString()), bytearray(payload)
    for _ in range(chance.choice([0, 0, 1, 3])):
        part = chance.choice([descriptors, payload])
        part[chance.randrange(len(part))] = chance.randrange(256)
    envelope = pb.Envelope.FromString(bytes(descriptors))
    for _ in range(chance.choice([0, 1, 2]) if envelope.fields else 0):
        field = chance.choice([*envelope.fields, *envelope.state])
        match chance.randrange(6):
            case 0:
                field.shape[chance.randrange(4) :] = chance.choices(NUMBERS, k=chance.randrange(3))
            case 1:
                field.path[:] = chance.choices(NAMES, k=chance.randrange(3))
            case 2:
                field.dtype = chance.choice(["bool", "bfloat16", "uint64", "complex64", "object"])
            case 3:
                field.encoding = chance.randrange(4)
            case 4:
                setattr(
                    field, chance.choice(["offset", "listed", "blocks"]), chance.choice(NUMBERS)
                )
            case 5:
                del payload[chance.randrange(len(payload) + 1) :]
    return envelope, np.frombuffer(payload, np.uint8)


@pytest.mark.parametrize("width", [2, 100], ids=["plain", "compressed"])
def test_a_spoiled_chunk_is_refused_cleanly_or_stored(width):
    columns = Numbered(3, 34, width).chunk(5) | {"ticks": np.ones((5, 3)), "skip": np.eye(5, 3)}
    sound = encoded(Chunk.of(columns, {"h": np.ones((3, 2))}))
    chance, outcomes = random.Random(0), {"stored": 0, "refused": 0}
    for _ in range(2500):
        try:
            chunk = codec.decode_chunk(*spoiled(*sound, chance), None)
            chunk.check_limits(Limits())
            for table in (PathTable("p", 100, device="cpu"), WindowTable("w", 100, window=2)):
                store_of(table).check(None, chunk)
                store_of(table).insert(None, chunk)
                table.end_writer()
                assert len(table) == chunk.steps
                assert chunk.steps == 0 or table.sample(1).keys() >= {"terminated"}
            outcomes["stored"] += 1
        except (ChunkError, DecodeError):
            outcomes["refused"] += 1
    assert min(outcomes.values()) > 300
