"""Figures and tables as Markdown. A figure that is a string says why there is none."""

from collections.abc import Sequence

Figure = float | str


def header(names: Sequence[str]) -> str:
    return f"{row(names)}\n|{'---|' * len(names)}"


def row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def number(value: Figure) -> str:
    """Three digits, in thousands or millions if it is large."""
    if isinstance(value, str):
        return value
    size, unit = (1e6, " M") if value >= 1e6 else (1e3, " k") if value >= 1e4 else (1, "")
    return f"{float(f'{value / size:.3g}'):,g}{unit}"


def times(value: Figure, base: Figure) -> str:
    return "" if isinstance(value, str) or isinstance(base, str) else f"{number(value / base)}x"
