"""Arrow arrays as NumPy columns. The dtype follows from the Arrow type alone, never from the values."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from distinput.nest import Nest, map_leaves
from distinput.ragged import Ragged
from distinput.spec import ArraySpec

ANY = pa.opaque(pa.null(), "any", "distinput")  # of a column whose values stay as they were parsed
GAP = ...  # as a fill value: NaN, in a column of objects whose other values keep their dtype
ITEMS = "[]"  # follows a list's name in those of its parts
_SHAPED = "shaped"


class Unfilled(ValueError):
    def __init__(self, examples: dict[str, str]):
        self.examples = examples  # of a fill value, by column

    def __str__(self) -> str:
        fill = ", ".join(f"{name!r}: {example}" for name, example in self.examples.items())
        return f"No value is given for {', '.join(map(repr, self.examples))}. Pass fill={{{fill}}}."


def columns_of(table: pa.Table | pa.RecordBatch, fill: Mapping[str, Any]) -> dict[str, Nest]:
    """Raises `Unfilled` for a null that neither its dtype nor `fill` covers."""
    return _named_columns(table.schema.names, table.columns, "", fill)


def spec_of_schema(schema: pa.Schema) -> dict[str, Nest]:
    empty = _named_columns(schema.names, [pa.nulls(0, kind) for kind in schema.types], "", {})
    return map_leaves(lambda column: ArraySpec(column.shape[1:], column.dtype), empty)


def _named_columns(
    names: list[str], arrays: list[Any], prefix: str, fill: Mapping[str, Any]
) -> dict[str, Nest]:
    columns = {}
    unfilled: dict[str, str] = {}
    for name, array in zip(names, arrays, strict=True):
        try:
            columns[name] = _column(array, prefix + name, fill)
        except Unfilled as error:
            unfilled |= error.examples
    if unfilled:
        raise Unfilled(unfilled)
    # A struct without fields has nowhere to keep its rows.
    return {name: column for name, column in columns.items() if not isinstance(column, dict) or column}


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
        if is_shaped(kind):
            return np.fromiter(
                map(np.reshape, column["data"], column["shape"], strict=True), object, len(array)
            )
        return column
    if types.is_dictionary(kind):
        return _column(array.dictionary_decode(), name, fill)
    if types.is_map(kind):
        return _column(array.cast(_entries_type(kind)), name, fill)
    if types.is_struct(kind):
        return _named_columns(kind.names, array.flatten(), f"{name}.", fill)
    if array.null_count and fill.get(name) is GAP:
        cells = np.fromiter([np.float64("nan")] * len(array), object, len(array))
        cells[array.is_valid().to_numpy(zero_copy_only=False)] = _scalars(array.drop_null())
        return cells
    if array.null_count:
        array = _without_nulls(array, name, fill.get(name))
    if is_list(kind):
        return _list_column(array, name, fill)
    if types.is_string(kind) or types.is_large_string(kind):
        array.validate(full=True)  # not every reader checks that text is UTF-8
    return array.to_numpy(zero_copy_only=False)


def is_list(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_field")


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray)


def shaped(storage: pa.StructType) -> pa.DataType:
    """The type of tensors of varying shape, each stored as its `data` and its `shape`."""
    return pa.opaque(storage, _SHAPED, "distinput")


def is_shaped(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.OpaqueType) and kind.type_name == _SHAPED


def parts(name: str, kind: pa.DataType) -> Iterator[tuple[str, pa.DataType]]:
    """A column and all that is nested in it, under names such as `turns[].role`."""
    yield name, kind
    if is_list(kind):
        yield from parts(name + ITEMS, kind.value_type)
    elif types.is_struct(kind):
        for field in kind:
            yield from parts(f"{name}.{field.name}", field.type)


def spellings(part: str) -> tuple[str, str]:
    """How users name a part: a list's items go by the list's own name, or as its `item`."""
    return part.replace(ITEMS, ""), part.replace(ITEMS, ".item")


def map_scalars(fn: Callable[[str, pa.DataType], pa.DataType], name: str, kind: pa.DataType) -> pa.DataType:
    """`kind`, with `fn` applied to those of its `parts` that are neither lists nor structs."""
    if is_list(kind):
        return pa.list_(map_scalars(fn, name + ITEMS, kind.value_type), getattr(kind, "list_size", -1))
    if types.is_struct(kind):
        return pa.struct(
            [(field.name, map_scalars(fn, f"{name}.{field.name}", field.type)) for field in kind]
        )
    return fn(name, kind)


def stored_type(kind: pa.DataType) -> pa.DataType:
    """One spelling for the types that make the same column, such as `string` and `large_string`."""
    if isinstance(kind, pa.BaseExtensionType):
        is_own = isinstance(kind, pa.FixedShapeTensorType) or is_shaped(kind) or kind == ANY
        return kind if is_own else stored_type(kind.storage_type)
    if types.is_timestamp(kind) and kind.tz:
        return pa.timestamp(kind.unit, "UTC")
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
    if value is None or is_list(kind) != is_sequence(value):
        return None
    return pa.scalar(value).cast(kind)


def _entries_type(kind: pa.MapType) -> pa.DataType:
    return pa.list_(pa.struct([kind.key_field, kind.item_field]))


def _without_nulls(array: pa.Array, name: str, value: Any) -> pa.Array:
    kind = array.type
    if (scalar := fill_scalar(value, kind)) is not None:
        return array.fill_null(scalar)
    if is_list(kind) or pa.nulls(0, kind).to_numpy(zero_copy_only=False).dtype.kind not in "fOMm":
        raise Unfilled({name: fill_example(kind)})
    return array


def fill_example(kind: pa.DataType) -> str:
    if types.is_fixed_size_list(kind):
        return f"[{fill_example(kind.value_type)}] * {kind.list_size}"
    return "[]" if is_list(kind) else "False" if types.is_boolean(kind) else "0"


def _scalars(array: pa.Array) -> np.ndarray:
    """As objects that are NumPy scalars, which `astype` would turn into Python's."""
    return np.fromiter(array.to_numpy(zero_copy_only=False), object, len(array))


def _list_column(array: pa.Array, name: str, fill: Mapping[str, Any]) -> Nest:
    item = f"{name}.item"
    for_items = {name + key[len(item) :]: fill[key] for key in fill if f"{key}.".startswith(f"{item}.")}
    try:
        items = _column(array.flatten(), name, {**fill, **for_items})
    except Unfilled as error:
        raise Unfilled({item if key == name else key: text for key, text in error.examples.items()}) from None
    if types.is_fixed_size_list(array.type):
        shape = (len(array), array.type.list_size)
        return map_leaves(lambda leaf: _dense(leaf).reshape(*shape, *_dense(leaf).shape[1:]), items)
    offsets = np.zeros(len(array) + 1, np.int64)
    np.cumsum(array.value_lengths().to_numpy(), out=offsets[1:])
    return map_leaves(lambda leaf: Ragged(_dense(leaf), offsets), items)


def _dense(column: Any) -> np.ndarray:
    """A `Ragged` holds one level of lists, so deeper ones become arrays of arrays."""
    return np.fromiter(column, object, len(column)) if isinstance(column, Ragged) else column
