"""Chunks and batches to and from the envelope: field descriptors over one aligned buffer.

A stream repeats a few envelopes, so each is worked out once. They are never changed afterwards.
"""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from millpond_core.arrays import DTYPES, Array, aligned
from millpond_core.batch import FlatBatch
from millpond_core.chunk import Chunk, Sparse
from millpond_core.compression import Choice, Packed, choose, is_packed
from millpond_core.limits import Limits
from millpond_core.payload import MAX_DEPTH, Described, Packer
from millpond_core.proto import replay_pb2 as pb
from millpond_core.spec import Field, Spec, refuse
from millpond_core.tree import Path, dotted

_NEXT = pb.Field.ENCODING_NEXT
_REMEMBERED, _LONGEST_REMEMBERED = 256, 1 << 14
_DEFAULT_LIMITS = Limits()


class _Layout(NamedTuple):
    fields: tuple[Described, ...]
    state: tuple[Described, ...] = ()
    info: tuple[Described, ...] = ()
    sources: tuple[str, ...] = ()


def encode_chunk(chunk: Chunk, compress: Choice = "auto") -> tuple[pb.Envelope, bytes]:
    """The payload is a copy: the chunk's arrays are free again."""
    chunk, packer = chunk.packed_as(choose(chunk.spec, compress, chunk.probe)), Packer()
    likes = chunk.spec.fields
    fields = packer.describe(
        {path: Packed(c, likes[path]) if is_packed(c) else c for path, c in chunk.columns.items()}
    )
    for path, (steps, values) in chunk.sparse.items():
        shape, offset = (chunk.length, chunk.lanes, *likes[path].shape), packer.add(steps)
        counts = len(steps), len(steps) * is_packed(values)
        fields += (Described(path, likes[path].dtype, shape, offset, _NEXT, *counts),)
        packer.add(values)
    return _envelope(_Layout(fields, packer.describe(chunk.state))), packer.payload()


def decode_chunk(
    envelope: pb.Envelope, payload: Array, version: int | None, limits: Limits = _DEFAULT_LIMITS
) -> Chunk:
    """Trusts nothing in its input. The chunk's arrays are views of `payload`."""
    described = len(envelope.fields) + len(envelope.state)
    limits.check("max_fields", described - 1, "chunk", refuse)  # "skip" does not count
    layout, size = _layout(envelope)
    limits.check("max_decoded_bytes", size, "chunk", refuse)
    columns, sparse, packed = {}, {}, {}
    for each in layout.fields:
        if each.encoding == _NEXT:
            if each.listed > math.prod(each.shape[:2]):
                each.refuse("lists more steps than it has")
            steps = each.view(payload, each.offset, "int64", (each.listed,))
            values = each.steps(payload, aligned(each.offset + steps.nbytes), steps.shape)
            sparse[each.path] = Sparse(steps, values)
        elif each.blocks and each.encoding == pb.Field.ENCODING_DENSE:
            columns[each.path] = each.steps(payload, each.offset, each.shape[:2])
        else:
            columns[each.path] = each.array(payload)
        if each.blocks:
            packed[each.path] = Field(each.dtype, each.shape[2:])
    chunk = Chunk(columns, sparse, _arrays(layout.state, payload), version, packed)
    chunk.check_limits(limits)
    return chunk


def encode_batch(batch: FlatBatch, compress: Choice = "auto") -> tuple[pb.Envelope, bytes]:
    packer = Packer()
    fields, state, info = map(packer.describe, batch.for_the_wire(compress))
    return _envelope(_Layout(fields, state, info, batch.sources)), packer.payload()


def decode_batch(envelope: pb.Envelope, payload: Array) -> FlatBatch:
    fields, state, info, sources = _layout(envelope)[0]
    return FlatBatch(
        _arrays(fields, payload), _arrays(state, payload), _arrays(info, payload), sources
    )


def encode_arrays(arrays: Mapping[Path, Array | Packed]) -> tuple[bytes, bytes]:
    """Their descriptors, and their payload."""
    packer = Packer()
    fields = [each._asdict() for each in packer.describe(arrays)]
    return pb.Envelope(fields=fields).SerializeToString(), packer.payload()


def decode_arrays(descriptors: bytes, payload: Array) -> dict[Path, Array]:
    return _arrays(map(Described.read, pb.Envelope.FromString(descriptors).fields), payload)


def encode_spec(spec: Spec) -> pb.Envelope:
    fields, state = (
        [pb.Field(path=path, dtype=each.dtype, shape=each.shape) for path, each in group.items()]
        for group in (spec.fields, spec.state)
    )
    return pb.Envelope(fields=fields, state=state)


def decode_spec(envelope: pb.Envelope) -> Spec:
    return Spec(
        *(
            {tuple(each.path): Field(each.dtype, each.shape) for each in group}
            for group in (envelope.fields, envelope.state)
        )
    )


@lru_cache(_REMEMBERED)
def _envelope(layout: _Layout) -> pb.Envelope:
    fields, state, info = ([each._asdict() for each in group] for group in layout[:3])
    return pb.Envelope(fields=fields, state=state, info=info, sources=layout.sources)


def _layout(envelope: pb.Envelope) -> tuple[_Layout, int]:
    """With the bytes of its fields and state, once decoded."""
    text = envelope.SerializeToString()
    return _read(text) if len(text) <= _LONGEST_REMEMBERED else _read.__wrapped__(text)


@lru_cache(_REMEMBERED)
def _read(text: bytes) -> tuple[_Layout, int]:
    envelope = pb.Envelope.FromString(text)
    fields, state, info = (
        tuple(map(Described.read, group))
        for group in (envelope.fields, envelope.state, envelope.info)
    )
    _check_paths([each.path for each in fields], bare=False)
    _check_paths([each.path for each in state], bare=True)
    size = sum(math.prod(each.shape) * DTYPES[each.dtype].itemsize for each in (*fields, *state))
    return _Layout(fields, state, info, tuple(envelope.sources)), size


def _check_paths(paths: list[Path], bare: bool) -> None:
    ordered = sorted(paths)
    for path, following in zip(ordered, [*ordered[1:], None], strict=False):
        if len(path) > MAX_DEPTH or not (path or bare):
            refuse(f'field "{dotted(path)}" needs a path of 1 to {MAX_DEPTH} names')
        if following is not None and following[: len(path)] == path:
            refuse(f'field "{dotted(path)}" clashes with field "{dotted(following)}"')


def _arrays(described: Iterable[Described], payload: Array) -> dict[Path, Array]:
    return {each.path: each.array(payload) for each in described}
