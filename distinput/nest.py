"""Nests: tuples, named tuples and dicts, in their own order. All else, a list too, is a leaf."""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any

Nest = Any
BRANCHES = (dict, tuple)


def leaves(nest: Nest) -> list[Any]:
    if not isinstance(nest, BRANCHES):
        return [nest]
    found = []
    for child in _children(nest):
        if isinstance(child, BRANCHES):
            found += leaves(child)
        else:
            found.append(child)
    return found


def map_leaves(fn: Callable[[Any], Any], nest: Nest) -> Nest:
    # This runs for every element, so a leaf is spared a call of its own.
    if isinstance(nest, dict):
        return {key: map_leaves(fn, x) if isinstance(x, BRANCHES) else fn(x) for key, x in nest.items()}
    if isinstance(nest, tuple):
        return _tuple_like(nest, [map_leaves(fn, x) if isinstance(x, BRANCHES) else fn(x) for x in nest])
    return fn(nest)


def map_across(fn: Callable[[Sequence[Any]], Any], nests: Sequence[Nest]) -> Nest:
    """Call `fn` on each leaf's values in all of `nests`. Raises `ValueError` if structures differ."""
    first = nests[0]
    kinds = set(map(type, nests))
    if isinstance(first, BRANCHES):
        family = dict if isinstance(first, dict) else tuple
        if all(issubclass(kind, family) for kind in kinds) and len(set(map(len, nests))) == 1:
            if isinstance(first, tuple):
                return _tuple_like(first, [map_across(fn, column) for column in zip(*nests, strict=True)])
            try:
                columns = {key: list(map(itemgetter(key), nests)) for key in first}
            except KeyError:
                pass
            else:
                return {key: map_across(fn, column) for key, column in columns.items()}
    elif not any(issubclass(kind, BRANCHES) for kind in kinds):
        return fn(nests)
    other = next(nest for nest in nests if _outline(nest) != _outline(first))
    raise ValueError(f"Structures differ: {describe(first)} and {describe(other)}.")


def unzip(split: Callable[[Any], Iterable[Any]], nest: Nest) -> Iterable[Nest]:
    """Cut every leaf into equally many values with `split`, and give a nest for each position."""
    return _unzip(split, nest) if leaves(nest) else ()


def _unzip(split: Callable[[Any], Iterable[Any]], nest: Nest) -> Iterable[Nest]:
    """A branch without leaves repeats for as long as its siblings last."""
    if not isinstance(nest, BRANCHES):
        return split(nest)
    children = [_unzip(split, child) for child in _children(nest)]
    rows: Iterable[Any] = zip(*children, strict=False) if children else repeat(())
    if isinstance(nest, dict):
        return map(dict, map(zip, repeat(tuple(nest)), rows))
    return map(nest._make, rows) if hasattr(nest, "_make") else rows


def describe(nest: Nest) -> str:
    """The structure without its data, such as `{'x': *, 'y': (*, *)}`."""
    return repr(map_leaves(lambda _: ..., nest)).replace("Ellipsis", "*")


def _children(branch: dict[Any, Any] | tuple[Any, ...]) -> Iterable[Nest]:
    return branch.values() if isinstance(branch, dict) else branch


def _outline(nest: Nest) -> Any:
    return set(nest) if isinstance(nest, dict) else len(nest) if isinstance(nest, tuple) else None


def _tuple_like(model: tuple[Any, ...], children: list[Any]) -> tuple[Any, ...]:
    return tuple(children) if type(model) is tuple or not hasattr(model, "_make") else model._make(children)
