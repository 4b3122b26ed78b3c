import numpy as np
import pytest
from google.protobuf.message import DecodeError

from millpond import MillpondError, PathTable, WindowTable
from millpond_core.data.chunk import Chunk
from millpond_core.proto import replay_pb2 as pb
from millpond_core.wire import codec, fast_protobuf, transport
from support import chunk, encoded


def test_pieces_join_around_other_messages():
    payload = np.random.default_rng(0).bytes(2 * transport.PIECE_BYTES + 5)
    parts = list(transport.frame(pb.WriteRequest(chunk={"sequence": 7}), payload))
    first, second, third = pb.WriteRequest.FromString(
        fast_protobuf.serialize(fast_protobuf.bundle(parts))
    ).bundle
    between, assembler = pb.WriteRequest(want_credit={}), transport.Assembler()
    assert assembler.feed(first) is None
    assert assembler.feed(between)[0] is between
    assert assembler.feed(second) is None
    head, joined = assembler.feed(third)
    assert (head.chunk.sequence, joined.tobytes()) == (7, payload)


@pytest.mark.parametrize("size", [0, 1, 127, 128, 16_384, transport.PIECE_BYTES])
def test_a_message_is_built_as_protobuf_builds_it(size):
    payload, head = np.random.default_rng(0).bytes(size), {"chunk": {"sequence": 7}}
    (parts,) = transport.frame(pb.WriteRequest(**head), payload)
    expected = pb.WriteRequest(**head, piece={"payload_size": size, "data": payload})
    assert pb.WriteRequest.FromString(fast_protobuf.serialize(parts)) == expected
    bundled = fast_protobuf.serialize(fast_protobuf.bundle([parts, parts]))
    assert pb.WriteRequest.FromString(bundled) == pb.WriteRequest(bundle=[expected, expected])


def test_a_payload_has_zeros_between_its_arrays():
    payload = codec.Payload()
    assert [payload.add(np.uint8([1, 2, 3])), payload.add(np.uint16([4]))] == [0, 64]
    assert (payload.size, payload.copy()) == (66, b"\1\2\3" + bytes(61) + b"\4\0")


def test_a_payload_that_was_never_joined_is_framed_as_its_copy_is():
    rng, payload, head = np.random.default_rng(0), codec.Payload(), pb.SampleResponse(batch={})
    for size in (5, transport.PIECE_BYTES - 64, 0, 3 * transport.PIECE_BYTES + 1, 7):
        payload.add(rng.integers(256, size=size, dtype=np.uint8))
    loose, joined = (
        list(map(fast_protobuf.serialize, transport.frame(head, each)))
        for each in (payload, payload.copy())
    )
    assert loose == joined
    assert (
        b"".join(pb.SampleResponse.FromString(each).piece.data for each in loose) == payload.copy()
    )


@pytest.mark.parametrize(("size", "reason"), [(2, "longer than its stated"), (2**40, "2 GiB")])
def test_a_payload_that_lies_about_its_size_is_refused(size, reason):
    with pytest.raises(MillpondError, match=reason):
        transport.Assembler().feed(pb.WriteRequest(piece={"payload_size": size, "data": b"abc"}))


def large(sequence):
    piece = {"payload_size": 40_000, "data": bytes([sequence]) * 40_000}
    return pb.WriteRequest(chunk={"sequence": sequence}, piece=piece)


def put_together(wire):
    found = fast_protobuf.parse(pb.WriteRequest, wire)
    for message, data in found:
        if data is not None:
            message.piece.data = bytes(data)
    return [message for message, _ in found]


def by_protobuf(wire):
    message = pb.WriteRequest.FromString(wire)
    return list(message.bundle) or [message]


MESSAGES = [large(1), pb.WriteRequest(bundle=[large(2), pb.WriteRequest(leave={}), large(3)])]


@pytest.mark.parametrize("message", MESSAGES)
def test_a_large_payload_is_left_where_it_arrived(message):
    wire = message.SerializeToString()
    assert fast_protobuf.parse(pb.WriteRequest, wire)[-1][1].obj is wire
    assert put_together(wire) == by_protobuf(wire)


@pytest.mark.parametrize("message", MESSAGES)
def test_damaged_and_unusual_messages_are_read_as_protobuf_reads_them(message):
    rng, whole, outcomes = np.random.default_rng(0), message.SerializeToString(), set()
    headers = [at for at in range(len(whole)) if len(set(whole[max(at - 2, 0) : at + 3])) > 1]
    extras = [b"", b"", b"", b"\x7a", b"\x7a\x00", b"\x72\x00", b"\x80\x01\x05", whole]
    for _ in range(1500):
        wire = bytearray(whole)
        for at in rng.choice(headers, rng.integers(3)):
            wire[at] = rng.choice([rng.integers(256), wire[at] ^ 1 << rng.integers(8)])
        before, after = (extras[each] for each in rng.integers(len(extras), size=2))
        wire = before + bytes(wire) + after
        try:
            expected = by_protobuf(wire)
        except DecodeError:
            outcomes.add("refused")
            with pytest.raises(DecodeError):
                put_together(wire)
        else:
            outcomes.add("read")
            assert put_together(wire) == expected
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("shift", [1, 2, 7])
def test_tables_take_a_payload_that_starts_at_any_byte(shift):
    given = chunk(40, 3, reward=np.ones((40, 3)), ticks=np.ones((40, 3)))
    envelope, payload = encoded(Chunk.of(given))
    shifted = np.frombuffer(bytes(shift) + payload, np.uint8, offset=shift)
    arrived = {p[0]: c for p, c in codec.decode_chunk(envelope, shifted, None).columns.items()}
    assert not arrived["reward"].flags.aligned
    paths, windows = PathTable("t", gamma=1, lam=1, device="cpu"), WindowTable("t", device="cpu")
    for table in (paths, windows):
        table.write(arrived)
    batch = paths.sample()
    assert batch["id"].tolist() == given["id"].T.ravel().tolist()
    assert batch.info.returns.tolist() == 3 * list(range(40, 0, -1))
    assert sorted(windows.top_priorities(120)["id"].ravel().tolist()) == sorted(given["id"].ravel())
