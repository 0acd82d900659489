"""The errors that distinput raises, and the checks behind most `ValueError`s."""

import operator
import pickle
import sys
from typing import Any


class DistinputError(Exception):
    """The base of every error that is not a bad argument."""


class ShardingError(DistinputError):
    """The policy cannot shard this pipeline."""


class DataError(DistinputError):
    """A bad record or a failing user function. The message has its place and its traceback."""

    def __init__(
        self,
        message: str,
        stage: str | None = None,
        worker: int | None = None,
        file: str | None = None,
        record: str | None = None,
    ):
        super().__init__(message)
        self.stage = stage
        self.worker = worker
        self.file = file
        self.record = record

    def __reduce__(self) -> tuple[Any, ...]:
        """Keeps the exception that caused it, which pickle would drop."""
        return _caused, (type(self), self.args, sealed(self.__cause__)), vars(self)


class CheckpointError(DistinputError):
    """A checkpoint is damaged, or was not made by this pipeline over these files."""


class StallError(DistinputError):
    """A wait passed its deadline. Nothing was consumed, so the call can be made again."""


class WorkerError(DistinputError):
    """An actor died, and may not be restarted."""


class OutOfRangeError(DistinputError):
    """`get_next` was called at the end of the data."""


def sealed(error: BaseException | None) -> bytes | None:
    """A user's exception in a pickle of its own, so that what holds it can travel even if it cannot."""
    import cloudpickle

    try:
        # A class of the main script comes back as itself only through the copy of cloudpickle that sent it.
        return None if error is None else sys.modules.get("ray.cloudpickle", cloudpickle).dumps(error)
    except Exception:
        return None


def unsealed(pickled: bytes | None) -> BaseException | None:
    try:
        return pickle.loads(pickled) if pickled else None
    except Exception:
        return None


def _caused(kind: type[DataError], arguments: tuple[Any, ...], cause: bytes | None) -> DataError:
    error = kind(*arguments)
    error.__cause__ = unsealed(cause)
    return error


def check_int(name: str, value: Any, minimum: int | None = None) -> int:
    """Return `value` as an int, or say what is wrong with the argument `name`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        bound = "greater than zero" if minimum == 1 else f"at least {minimum}"
        raise ValueError(f"{name} must be {bound}.")
    return number


def check_index(name: str, value: Any, count: int) -> int:
    if not 0 <= (number := check_int(name, value)) < count:
        raise ValueError(f"{name} must be between 0 and {count - 1}")
    return number
