"""Nests: tuples, named tuples and mappings, in their own order. All else, a list too, is a leaf.

Any mapping counts as a dict, and what is made from it is one.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from operator import itemgetter
from typing import Any

Nest = Any


def _family(kind: type) -> type | None:
    """`dict` or `tuple` for the type of a branch, and `None` for that of a leaf."""
    return dict if issubclass(kind, Mapping) else tuple if issubclass(kind, tuple) else None


# `isinstance` with an abstract class takes several times as long.
family: Callable[[type], type | None] = lru_cache(1024)(_family)


def leaves(nest: Nest) -> list[Any]:
    if not family(type(nest)):
        return [nest]
    found = []
    for child in _children(nest):
        if family(type(child)):
            found += leaves(child)
        else:
            found.append(child)
    return found


def named_leaves(nest: Nest, name: str) -> list[tuple[str, Any]]:
    """Each leaf, and how it is reached from `name`, such as `value['x'][0]`."""
    if not family(type(nest)):
        return [(name, nest)]
    children = enumerate(nest) if isinstance(nest, tuple) else nest.items()
    return [pair for key, child in children for pair in named_leaves(child, f"{name}[{key!r}]")]


def map_leaves(fn: Callable[[Any], Any], nest: Nest) -> Nest:
    # This runs for every element, so a leaf is spared a call of its own.
    if (kind := family(type(nest))) is dict:
        return {key: map_leaves(fn, x) if family(type(x)) else fn(x) for key, x in nest.items()}
    if kind is tuple:
        return tuple_like(nest, [map_leaves(fn, x) if family(type(x)) else fn(x) for x in nest])
    return fn(nest)


def map_across(fn: Callable[[Sequence[Any]], Any], nests: Sequence[Nest]) -> Nest:
    """Call `fn` on each leaf's values in all of `nests`. Raises `ValueError` if structures differ."""
    first = nests[0]
    families = set(map(family, set(map(type, nests))))
    if families == {None}:
        return fn(nests)
    if len(families) == 1 and len(set(map(len, nests))) == 1:
        if isinstance(first, tuple):
            return tuple_like(first, [map_across(fn, column) for column in zip(*nests, strict=True)])
        try:
            columns = {key: list(map(itemgetter(key), nests)) for key in first}
        except KeyError:
            pass
        else:
            return {key: map_across(fn, column) for key, column in columns.items()}
    other = next(nest for nest in nests if _outline(nest) != _outline(first))
    message = f"Structures differ: {describe(first)} and {describe(other)}."
    if isinstance(first, Mapping) and isinstance(other, Mapping):
        odd = ", ".join(sorted(map(repr, set(first) ^ set(other))))
        message += f" Only one has {odd}. Choose the keys with a map, or with a source's columns=."
    raise ValueError(message)


def unzip(split: Callable[[Any], Iterable[Any]], nest: Nest) -> Iterable[Nest]:
    """Cut every leaf into equally many values with `split`, and give a nest for each position."""
    return _unzip(split, nest) if leaves(nest) else ()


def _unzip(split: Callable[[Any], Iterable[Any]], nest: Nest) -> Iterable[Nest]:
    """A branch without leaves repeats for as long as its siblings last."""
    if not family(type(nest)):
        return split(nest)
    children = [_unzip(split, child) for child in _children(nest)]
    rows: Iterable[Any] = zip(*children, strict=False) if children else repeat(())
    if not isinstance(nest, tuple):
        return map(dict, map(zip, repeat(tuple(nest)), rows))
    return map(nest._make, rows) if hasattr(nest, "_make") else rows


def describe(nest: Nest) -> str:
    """The structure without its data, such as `{'x': *, 'y': (*, *)}`."""
    return repr(map_leaves(lambda _: ..., nest)).replace("Ellipsis", "*")


def _children(branch: Mapping[Any, Any] | tuple[Any, ...]) -> Iterable[Nest]:
    return branch if isinstance(branch, tuple) else branch.values()


def _outline(nest: Nest) -> Any:
    return set(nest) if isinstance(nest, Mapping) else len(nest) if isinstance(nest, tuple) else None


def tuple_like(model: tuple[Any, ...], children: list[Any]) -> tuple[Any, ...]:
    return tuple(children) if type(model) is tuple or not hasattr(model, "_make") else model._make(children)
