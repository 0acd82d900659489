"""Figures and tables as Markdown."""

from collections.abc import Iterable, Sequence
from typing import Any

_RATE_UNITS = ((1e6, " M"), (1e3, " k"), (1, ""))
_TIME_UNITS = ((1, " s"), (1e-3, " ms"), (1e-6, " µs"), (1e-9, " ns"))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.10f}".rstrip("0").rstrip(".")


def times(ratio: float) -> str:
    return f"{number(ratio)}x"


def percent(share: float) -> str:
    return f"{share:.2%}"


def rate(value: float | str) -> str:
    return _with_unit(value, _RATE_UNITS)


def duration(seconds: float | str) -> str:
    return _with_unit(seconds, _TIME_UNITS)


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def _with_unit(value: float | str, units: Sequence[tuple[float, str]]) -> str:
    if isinstance(value, str):
        return value
    size, unit = next((each for each in units if value >= each[0]), units[-1])
    return number(value / size) + unit
