"""New values for fields of stored windows."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from millpond_core.data.arrays import DTYPE_NAMES, Array, to_numpy, widened
from millpond_core.data.chunk import leaves
from millpond_core.data.placed import fetched
from millpond_core.data.spec import MAY_BE_VECTORS, RESERVED, Spec
from millpond_core.data.tree import KeyPath, Tree, dotted
from millpond_core.errors import ChunkError, MillpondError, suggest


class FieldUpdate(NamedTuple):
    """Has N keys, and for some fields the [N, window, ...] values of those windows."""

    keys: Array
    columns: dict[KeyPath, Array]

    @classmethod
    def of(cls, keys: Any, columns: Tree) -> Self:
        """Makes an update from a user's arrays or tensors, with the checks that need no table."""
        try:
            keys = to_numpy(keys)
        except (TypeError, ValueError, RuntimeError) as error:
            _refuse(f"keys must be an array ({error})")
        if keys.ndim != 1 or (len(keys) and keys.dtype != np.int64):
            _refuse(f"keys are int64[N], as batch.info.key is, not {keys.dtype}{list(keys.shape)}")
        if not (isinstance(columns, Mapping) and columns):
            _refuse("the new values are a mapping of one or more field names to arrays")
        try:
            arrays = fetched(leaves(columns, "field"))
        except ChunkError as error:
            raise MillpondError(str(error)) from None
        for path, array in arrays.items():
            if array.shape[:1] != keys.shape:
                _refuse(
                    f'field "{dotted(path)}" has shape {list(array.shape)}, '
                    f"but needs a window for each of {len(keys)} keys"
                )
        return cls(keys.astype(np.int64), arrays)

    def fitted_to(self, spec: Spec, window: int, table: str) -> Self:
        """Returns the update in a table's own dtypes, or raises `MillpondError`."""
        columns = {}
        for path, array in self.columns.items():
            name = dotted(path)
            if path not in spec.fields:
                known = suggest(name, map(dotted, spec.fields))
                raise MillpondError(f'table "{table}" has no field "{name}"{known}')
            if name in RESERVED:
                array = _as_reserved(name, array)
            field = spec.fields[path]
            shape = (len(self.keys), window, *field.shape)
            if (DTYPE_NAMES[array.dtype], array.shape) != (field.dtype, shape):
                _refuse(
                    f'field "{name}" must be {field.dtype}{list(shape)}, which is [keys, window, '
                    f"...] without any history, not {DTYPE_NAMES[array.dtype]}{list(array.shape)}"
                )
            columns[path] = array
        return self._replace(columns=columns)


def _as_reserved(name: str, given: Array) -> Array:
    """Converts a reward or a value as a chunk's is. The other reserved fields cannot change."""
    if name not in MAY_BE_VECTORS:
        _refuse(f'field "{name}" is part of how episodes were played, and cannot be overwritten')
    given = widened(given)
    if given.dtype.kind == "c" or not (np.abs(given) <= np.finfo(np.float32).max).all():
        _refuse(f'every entry of field "{name}" must be a finite float32')
    return given.astype(np.float32)


def _refuse(fault: str) -> NoReturn:
    raise MillpondError(f"{fault}; nothing was changed")
