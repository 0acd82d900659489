"""One schema for Parquet files that differ as schemas evolve, and each file's rows in it."""

import json
import pickletools
from collections.abc import Collection, Iterator, Mapping, Sequence

import pyarrow as pa
from pyarrow import types

from distinput.formats.arrow import ITEMS, is_list, parts, shaped, spellings, stored_type

RAY_PREFIX = "ray-data.arrow_"  # of the names of Ray Data's types, as `read_footer` respells them
_RAY_TENSORS = (f"{RAY_PREFIX}tensor", f"{RAY_PREFIX}tensor_v2")
_RAY_SHAPED = f"{RAY_PREFIX}variable_shaped_tensor"


def column_type(field: pa.Field) -> pa.DataType:
    """Like `stored_type`, with the tensors that Ray Data writes."""
    kind, metadata = stored_type(field.type), field.metadata or {}
    extension = metadata.get(b"ARROW:extension:name", b"").decode()
    if extension in _RAY_TENSORS and is_list(kind):
        return pa.fixed_shape_tensor(kind.value_type, _shape(metadata.get(b"ARROW:extension:metadata", b"")))
    if extension == _RAY_SHAPED:
        return shaped(kind)
    if types.is_struct(field.type):
        return pa.struct([(inner.name, column_type(inner)) for inner in field.type])
    return kind


def _shape(details: bytes) -> list[int]:
    if details.startswith(b"["):
        return json.loads(details)
    # Older releases pickled the tuple. Its numbers are picked out, as loading a pickle could run anything.
    return [size for op, size, _ in pickletools.genops(details) if op.name.startswith("BININT")]  # type: ignore[misc]


def leaves(name: str, kind: pa.DataType) -> Iterator[tuple[str, pa.DataType]]:
    """The parts of a column that Parquet stores, in its order."""
    for part, inner in parts(name, kind):
        if isinstance(inner, pa.BaseExtensionType):
            yield from leaves(part, inner.storage_type)
        elif not types.is_nested(inner):
            yield part, inner


def select(found: Mapping[str, pa.DataType], names: Sequence[str]) -> dict[str, pa.DataType]:
    """The columns that `names` asks for, in that order. One such as `"parent.field"` prunes its parent."""
    nested = [name for name in names if name not in found]
    chosen = {}
    for name in names:
        for column in [name] if name in found else (key for key in found if name.startswith(f"{key}.")):
            kind = found[column] if column in names else _pruned(column, found[column], nested)
            if kind is not None:
                chosen[column] = kind
    return chosen


def _pruned(name: str, kind: pa.DataType, wanted: Collection[str]) -> pa.DataType | None:
    if any(spelling in wanted for spelling in spellings(name)):
        return kind
    if is_list(kind):
        items = _pruned(name + ITEMS, kind.value_type, wanted)
        return None if items is None else pa.list_(items, getattr(kind, "list_size", -1))
    if types.is_struct(kind):
        fields = [(field.name, _pruned(f"{name}.{field.name}", field.type, wanted)) for field in kind]
        kept = [field for field in fields if field[1] is not None]
        return pa.struct(kept) if kept else None
    return None


def unify(schemas: Sequence[tuple[str, Mapping[str, pa.DataType]]]) -> dict[str, pa.DataType]:
    """The narrowest types that hold the columns of all files. Each schema comes with a file's path."""
    unified: dict[str, pa.DataType] = {}
    first_paths: dict[str, str] = {}
    conflicts: dict[str, str] = {}
    for path, schema in schemas:
        for name, kind in schema.items():
            known = unified.setdefault(name, kind)
            first = first_paths.setdefault(name, path)
            try:
                if known != kind:
                    pair = [pa.schema({name: _beside(*each)}) for each in ((known, kind), (kind, known))]
                    unified[name] = pa.unify_schemas(pair, promote_options="permissive").types[0]
            except pa.ArrowException:
                conflicts.setdefault(name, f"{name!r} is {known} in {first}, but {kind} in {path}")
    if conflicts:
        raise ValueError(
            f"No type holds the values of all files: {'; '.join(conflicts.values())}. Leave such a column "
            "out with columns=, or read the files as separate datasets and convert it in a map."
        )
    return unified


def _beside(kind: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Arrow unifies an integer and a decimal with a digit too few for its own cast."""
    return pa.decimal128(20, 0) if types.is_integer(kind) and types.is_decimal(other) else kind


def absent(name: str, kind: pa.DataType, found: pa.DataType | None) -> Iterator[tuple[str, pa.DataType]]:
    """The parts of a column that are always null in a file that stores it as `found`, or not at all."""
    is_absent = found is None or types.is_null(found)
    if types.is_struct(kind):
        own = {} if is_absent else {field.name: field.type for field in found}  # type: ignore[union-attr]
        for field in kind:
            yield from absent(f"{name}.{field.name}", field.type, own.get(field.name))
    elif found is None or is_absent:
        yield name, kind
    elif is_list(kind) and not types.is_null(found.value_type):  # lists that are all empty have no item type
        yield from absent(name + ITEMS, kind.value_type, found.value_type)


def without_views(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Arrow can neither compare nor pick rows of a type such as `string_view`."""
    kinds = [stored_type(kind) if "_view" in str(kind) else kind for kind in batch.schema.types]
    return (
        batch
        if kinds == batch.schema.types
        else batch.cast(pa.schema(zip(batch.schema.names, kinds, strict=True)))
    )


def conform(batch: pa.RecordBatch, schema: pa.Schema, constants: Mapping[str, str | None]) -> pa.RecordBatch:
    """Raises `ValueError` for a value that its wider type cannot hold exactly."""
    if batch.schema == schema:
        return batch
    stored = dict(zip(batch.schema.names, batch.columns, strict=True))
    arrays = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        array = stored.get(name)
        if array is None and constants.get(name) is not None:
            array = pa.repeat(pa.scalar(constants[name]).cast(kind), len(batch))
        elif array is None or types.is_null(array.type):
            array = pa.nulls(len(batch), kind)
        elif array.type != kind and stored_type(array.type) != kind:
            try:
                array = (array.storage if isinstance(array, pa.ExtensionArray) else array).cast(kind)
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
                raise ValueError(f"Column {name!r} is {kind} in the dataset as a whole: {error}") from None
        arrays.append(array)
    return pa.record_batch(arrays, schema.names)
