"""Annotations are evaluated only when read, and cloudpickle reads those of a function that it copies."""

from annotationlib import Format, get_annotations
from types import FunctionType


def make_picklable(function: FunctionType) -> None:
    """If they name what is imported only under `TYPE_CHECKING`, they become text, as if they were quoted."""
    try:
        get_annotations(function)
    except Exception:
        function.__annotations__ = get_annotations(function, format=Format.STRING)
