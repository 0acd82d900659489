"""Arrow arrays as NumPy columns. The dtype follows from the Arrow type alone, never from the values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from distinput.nest import Nest, map_leaves
from distinput.ragged import Ragged
from distinput.spec import ArraySpec


def columns_of(table: pa.Table | pa.RecordBatch, fill: Mapping[str, Any]) -> dict[str, Nest]:
    """Raises `ValueError` for a null that neither its dtype nor `fill` covers."""
    return _named_columns(table.schema.names, table.columns, "", fill)


def spec_of_schema(schema: pa.Schema) -> dict[str, Nest]:
    empty = _named_columns(schema.names, [pa.nulls(0, kind) for kind in schema.types], "", {})
    return map_leaves(lambda column: ArraySpec(column.shape[1:], column.dtype), empty)


def _named_columns(
    names: list[str], arrays: list[Any], prefix: str, fill: Mapping[str, Any]
) -> dict[str, Nest]:
    columns = ((name, _column(array, prefix + name, fill)) for name, array in zip(names, arrays, strict=True))
    # A struct without fields has nowhere to keep its rows.
    return {name: column for name, column in columns if not isinstance(column, dict) or column}


def _column(array: Any, name: str, fill: Mapping[str, Any]) -> Nest:
    """`name` is the key in `fill`; a struct's fields are named `"parent.field"`."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    kind = array.type
    if types.is_primitive(kind) and not array.null_count:
        return array.to_numpy(zero_copy_only=False)
    if isinstance(kind, pa.BaseExtensionType):
        column = _column(array.storage, name, fill)
        if isinstance(kind, pa.FixedShapeTensorType):
            column = column.reshape(len(array), *kind.shape)
            return column.transpose(0, *(axis + 1 for axis in kind.permutation or range(len(kind.shape))))
        return column
    if types.is_dictionary(kind):
        return _column(array.dictionary_decode(), name, fill)
    if types.is_map(kind):
        return _column(array.cast(_entries_type(kind)), name, fill)
    if types.is_struct(kind):
        return _named_columns(kind.names, array.flatten(), f"{name}.", fill)
    if array.null_count:
        array = _without_nulls(array, name, fill.get(name))
    if is_list(kind):
        return _list_column(array, name, fill)
    if types.is_string(kind) or types.is_large_string(kind):
        array.validate(full=True)  # not every reader checks that text is UTF-8
    return array.to_numpy(zero_copy_only=False)


def is_list(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_field")


def stored_type(kind: pa.DataType) -> pa.DataType:
    """One spelling for the types that make the same column, such as `string` and `large_string`."""
    if types.is_dictionary(kind):
        return stored_type(kind.value_type)
    if types.is_map(kind):
        return stored_type(_entries_type(kind))
    if types.is_struct(kind):
        return pa.struct([(field.name, stored_type(field.type)) for field in kind])
    if is_list(kind):
        return pa.list_(stored_type(kind.value_type), getattr(kind, "list_size", -1))
    if types.is_large_string(kind) or types.is_string_view(kind):
        return pa.string()
    return pa.binary() if types.is_large_binary(kind) or types.is_binary_view(kind) else kind


def fill_scalar(value: Any, kind: pa.DataType) -> pa.Scalar | None:
    """`value` as a `kind`, or `None` if it does not apply: a list fills cells, and a scalar their items."""
    if value is None or is_list(kind) != isinstance(value, list | tuple | np.ndarray):
        return None
    return pa.scalar(value).cast(kind)


def _entries_type(kind: pa.MapType) -> pa.DataType:
    return pa.list_(pa.struct([kind.key_field, kind.item_field]))


def _without_nulls(array: pa.Array, name: str, value: Any) -> pa.Array:
    kind = array.type
    if (scalar := fill_scalar(value, kind)) is not None:
        return array.fill_null(scalar)
    if is_list(kind) or pa.nulls(0, kind).to_numpy(zero_copy_only=False).dtype.kind not in "fO":
        example = "[]" if is_list(kind) else "value"
        raise ValueError(f"Column {name!r} ({kind}) has no value here. Pass fill={{{name!r}: {example}}}.")
    return array


def _list_column(array: pa.Array, name: str, fill: Mapping[str, Any]) -> Nest:
    items = _column(array.flatten(), name, fill)
    if types.is_fixed_size_list(array.type):
        shape = (len(array), array.type.list_size)
        return map_leaves(lambda leaf: _dense(leaf).reshape(*shape, *_dense(leaf).shape[1:]), items)
    offsets = np.zeros(len(array) + 1, np.int64)
    np.cumsum(array.value_lengths().to_numpy(), out=offsets[1:])
    return map_leaves(lambda leaf: Ragged(_dense(leaf), offsets), items)


def _dense(column: Any) -> np.ndarray:
    """A `Ragged` holds one level of lists, so deeper ones become arrays of arrays."""
    return np.fromiter(column, object, len(column)) if isinstance(column, Ragged) else column
