"""An exception on its way to another process."""

import traceback
from contextlib import suppress
from typing import NamedTuple

from ray import cloudpickle

from distinput.errors import DistinputError


class Failed(NamedTuple):
    error: Exception

    @classmethod
    def of(cls, error: BaseException, where: str) -> "Failed":
        """A copy of `error` that survives pickling, with its traceback as a note."""
        copy: Exception = DistinputError(f"{type(error).__name__}: {error}")
        # Any other kind would end the caller's process, or its loop.
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            with suppress(Exception):
                copy = cloudpickle.loads(cloudpickle.dumps(error))
        copy.add_note(f"Raised on {where}:\n{''.join(traceback.format_exception(error))}")
        return cls(copy)
