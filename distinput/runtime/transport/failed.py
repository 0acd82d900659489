"""The envelope of a call's result, on either transport: a reply is the result itself, or a `Failed`."""

import traceback
from contextlib import suppress
from typing import Any, NamedTuple

from ray import cloudpickle

from distinput.errors import DistinputError


class Failed(NamedTuple):
    error: Exception

    @classmethod
    def of(cls, error: BaseException, where: str) -> Failed:
        """A copy of `error` that survives pickling, with its traceback as a note."""
        copy: Exception = DistinputError(f"{type(error).__name__}: {error}")
        # Any other kind would end the caller's process, or its loop.
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            with suppress(Exception):  # An error that cannot be pickled keeps only its text.
                copy = cloudpickle.loads(cloudpickle.dumps(error))
        copy.add_note(f"Raised on {where}:\n{''.join(traceback.format_exception(error))}")
        return cls(copy)


def raised(reply: Any) -> Any:
    """The result in a reply. An error is raised here, with the type that it had there."""
    if type(reply) is Failed:
        raise reply.error
    return reply
