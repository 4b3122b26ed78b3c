"""Chunks and batches to and from the envelope: field descriptors over one aligned buffer."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from millpond_core.arrays import DTYPE_NAMES, DTYPES, Array, to_numpy, to_tensor
from millpond_core.batch import FlatBatch
from millpond_core.chunk import Chunk, Sparse
from millpond_core.proto import replay_pb2 as pb
from millpond_core.spec import Field, Spec, refuse
from millpond_core.tree import Path, dotted

ALIGNMENT = 64
MAX_DEPTH = 32  # of a shape, and of nesting


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class _Packer:
    def __init__(self) -> None:
        self._parts: list[Any] = []
        self._size = 0

    def add(self, array: Array) -> int:
        offset = _aligned(self._size)
        self._parts += [bytes(offset - self._size), np.ascontiguousarray(array).ravel().view("u1")]
        self._size = offset + array.nbytes
        return offset

    def describe(self, arrays: Mapping[Path, Array]) -> list[pb.Field]:
        return [
            pb.Field(path=path, dtype=DTYPE_NAMES[a.dtype], shape=a.shape, offset=self.add(a))
            for path, a in arrays.items()
        ]

    def payload(self) -> bytes:
        return b"".join(self._parts)


def encode_chunk(chunk: Chunk) -> tuple[pb.Envelope, bytes]:
    """The payload is a copy: the chunk's arrays are free again."""
    packer = _Packer()
    fields = packer.describe(chunk.columns)
    for path, sparse in chunk.sparse.items():
        like = chunk.spec.fields[path]
        fields.append(
            pb.Field(
                path=path,
                dtype=like.dtype,
                shape=(chunk.length, chunk.lanes, *like.shape),
                offset=packer.add(sparse.steps),
                encoding=pb.Field.ENCODING_NEXT,
                listed=len(sparse.steps),
            )
        )
        packer.add(sparse.values)
    return pb.Envelope(fields=fields, state=packer.describe(chunk.state)), packer.payload()


def decode_chunk(envelope: pb.Envelope, payload: Array, version: int | None) -> Chunk:
    """Trusts nothing in its input. The chunk's arrays are views of `payload`."""
    _check_paths([tuple(each.path) for each in envelope.fields], bare=False)
    _check_paths([tuple(each.path) for each in envelope.state], bare=True)
    dense, sparse = [], {}
    for each in envelope.fields:
        if each.encoding == pb.Field.ENCODING_NEXT:
            steps = _view(payload, each, each.offset, "int64", (each.listed,))
            offset = _aligned(each.offset + steps.nbytes)
            values = _view(payload, each, offset, each.dtype, (each.listed, *each.shape[2:]))
            sparse[tuple(each.path)] = Sparse(steps, values)
        else:
            dense.append(each)
    return Chunk(_views(payload, dense), sparse, _views(payload, envelope.state), version)


def encode_batch(batch: FlatBatch) -> tuple[pb.Envelope, bytes]:
    packer = _Packer()
    fields, state, info = (
        packer.describe({path: to_numpy(tensor) for path, tensor in group.items()})
        for group in (batch.columns, batch.state, batch.info)
    )
    return pb.Envelope(
        fields=fields, state=state, info=info, sources=batch.sources
    ), packer.payload()


def decode_batch(envelope: pb.Envelope, payload: Array) -> FlatBatch:
    fields, state, info = (
        {path: to_tensor(array) for path, array in _views(payload, group).items()}
        for group in (envelope.fields, envelope.state, envelope.info)
    )
    return FlatBatch(fields, state, info, tuple(envelope.sources))


def encode_arrays(arrays: Mapping[Path, Array]) -> tuple[bytes, bytes]:
    """Their descriptors, and their payload."""
    packer = _Packer()
    return pb.Envelope(fields=packer.describe(arrays)).SerializeToString(), packer.payload()


def decode_arrays(descriptors: bytes, payload: Array) -> dict[Path, Array]:
    return _views(payload, pb.Envelope.FromString(descriptors).fields)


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


def _check_paths(paths: list[Path], bare: bool) -> None:
    ordered = sorted(paths)
    for path, following in zip(ordered, [*ordered[1:], None], strict=False):
        if len(path) > MAX_DEPTH or not (path or bare):
            refuse(f'field "{dotted(path)}" needs a path of 1 to {MAX_DEPTH} names')
        if following is not None and following[: len(path)] == path:
            refuse(f'field "{dotted(path)}" clashes with field "{dotted(following)}"')


def _views(payload: Array, fields: Iterable[pb.Field]) -> dict[Path, Array]:
    views = {}
    for each in fields:
        path = tuple(each.path)
        if each.encoding != pb.Field.ENCODING_DENSE:
            refuse(f'field "{dotted(path)}" cannot have encoding {each.encoding}')
        views[path] = _view(payload, each, each.offset, each.dtype, tuple(each.shape))
    return views


def _view(payload: Array, of: pb.Field, offset: int, dtype: str, shape: tuple[int, ...]) -> Array:
    if dtype not in DTYPES:
        fault = f'has the unknown dtype "{dtype}"'
    elif len(shape) > MAX_DEPTH or math.prod(filter(None, shape)) >= 2**40:
        fault = "has too large a shape"
    elif offset % ALIGNMENT:
        fault = f"starts at byte {offset}, which is not a multiple of {ALIGNMENT}"
    elif (end := offset + math.prod(shape) * DTYPES[dtype].itemsize) > len(payload):
        fault = f"ends at byte {end} of a payload of {len(payload)}"
    else:
        return payload[offset:end].view(DTYPES[dtype]).reshape(shape)
    refuse(f'field "{dotted(tuple(of.path))}" {fault}')
