"""Finding the flags by which a module sets itself up once, such as `_is_loaded`, from its source.

Such a flag is plain data, but says something about the caller's process that is not true of an actor's.
Names here are not qualified: a global and a class's attribute go by their last part.
"""

import ast
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

_GROWING = frozenset({"append", "extend", "insert"})
_CHANGING = _GROWING | {"add", "update", "setdefault"}


class _Effects(NamedTuple):
    reads: set[str]
    writes: set[str]
    grows: set[str]  # what would hold its contents twice if the code ran again
    switches: set[str]  # what is set to a constant
    calls: set[str]


class Guards:
    def __init__(self, source: str):
        tree = ast.parse(source)
        self._functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        self._globals = {
            name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names
        }
        self._named: dict[str, list[ast.FunctionDef]] = {}
        for function in self._functions:
            self._named.setdefault(function.name, []).append(function)

    def to_withhold(self, plain: Set[str], missing: Set[str]) -> set[str]:
        """Those of the `plain` names that would keep an actor from setting itself up as the caller has.

        The caller has objects under the `missing` names, which the actor has not.
        """
        withheld: set[str] = set()
        for function in self._functions:
            for tested, guarded in self._conditions(function):
                flags = tested & guarded.writes
                if flags and (guarded.writes & missing or self._only_acts(flags, guarded, plain)):
                    withheld |= flags | guarded.grows
            # A flag that is always set beside an object may be tested in another module.
            own = self._effects(function.body, follows=False)
            always = [statement for statement in function.body if isinstance(statement, ast.Assign)]
            if own.writes & missing and (flags := self._effects(always, follows=False).switches):
                withheld |= flags | own.grows
        return withheld & plain

    def _conditions(self, function: ast.FunctionDef) -> Iterator[tuple[set[str], _Effects]]:
        """What each `if` tests, and what the code does that runs or not by that."""
        for node in ast.walk(function):
            if isinstance(node, ast.If):
                returns = any(
                    isinstance(branch[-1], ast.Return) for branch in (node.body, node.orelse) if branch
                )
                guarded = function.body if returns else [*node.body, *node.orelse]
                yield self._effects([node.test]).reads, self._effects(guarded)

    def _only_acts(self, flags: Set[str], guarded: _Effects, plain: Set[str]) -> bool:
        """Whether the flags only keep calls, such as one that registers a codec, from being made twice."""
        if not (guarded.calls and flags <= guarded.switches and guarded.writes & plain <= flags):
            return False
        readers = [each for each in self._functions if self._effects([each], follows=False).reads & flags]
        return all(self._effects([each]).writes & flags for each in readers)

    def _effects(self, code: Iterable[ast.AST], follows: bool = True) -> _Effects:
        """With `follows`, also of the module's functions that it calls."""
        effects, pending = _Effects(set(), set(), set(), set(), set()), list(code)
        for node in (node for top in pending for node in ast.walk(top)):
            match node:
                case ast.Name(name, ast.Load()) | ast.Attribute(_, name, ast.Load()):
                    effects.reads.add(name)
                case ast.Name(name) if name in self._globals:
                    effects.writes.add(name)
                case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                    effects.writes.update(_names(node))
                case ast.Assign(targets, ast.Constant()):
                    effects.switches.update(*map(_names, targets))
                case ast.AugAssign(target):
                    effects.grows.update(_names(target))
                case ast.Call(ast.Attribute(receiver, method)) if method in _CHANGING:
                    effects.writes.update(_names(receiver))
                    effects.grows.update(_names(receiver) if method in _GROWING else ())
                case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if name not in effects.calls:
                    effects.calls.add(name)
                    pending += self._named.get(name, []) if follows else []
        return effects


def _names(target: ast.AST) -> list[str]:
    """Those along `a.b[0].c`, unless it belongs to an instance."""
    names = []
    while isinstance(target, ast.Attribute | ast.Subscript):
        names += [target.attr] if isinstance(target, ast.Attribute) else []
        target = target.value
    root = target.id if isinstance(target, ast.Name) else ""
    return [] if root == "self" and "__class__" not in names else [root, *names]
