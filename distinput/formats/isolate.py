"""Finding the bad records of a block, so that the good ones around them are kept."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from distinput.formats.base import BadRecord, Records


def isolate(convert: Callable[[int, int], Any], positions: np.ndarray) -> Iterator[Records | BadRecord]:
    """Convert all rows with `convert(first, stop)`, halving any run for which it raises `ValueError`."""
    runs = [(0, len(positions))] if len(positions) else []
    while runs:
        first, stop = runs.pop()
        try:
            data = convert(first, stop)
        except ValueError as error:
            middle = (first + stop) // 2
            if middle == first:
                yield BadRecord(int(positions[first]), str(error))
            else:
                runs += [(middle, stop), (first, middle)]
        else:
            yield Records(data, positions[first:stop])
