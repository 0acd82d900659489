"""Passing the loader's epoch on to datasets and samplers that have a `set_epoch` of their own."""

from collections.abc import Iterable
from typing import Any


class Followers:
    def __init__(self, candidates: Iterable[Any]):
        self._followers = [each for each in candidates if callable(getattr(each, "set_epoch", None))]
        # The `epoch` that each was left with, or `None` once the program has set another by itself.
        self._left_at = [0 if _epoch_of(each) == 0 else None for each in self._followers]

    def set_epoch(self, epoch: int) -> None:
        for number, follower in enumerate(self._followers):
            is_ours = self._is_ours(number)
            follower.set_epoch(epoch)
            self._left_at[number] = epoch if is_ours else None

    def advance(self, epoch: int) -> None:
        """After a whole epoch. Without this, a program that never calls `set_epoch` repeats its order."""
        for number, follower in enumerate(self._followers):
            if is_ours := self._is_ours(number):
                follower.set_epoch(epoch)
            self._left_at[number] = epoch if is_ours else None

    def _is_ours(self, number: int) -> bool:
        return self._left_at[number] is not None and self._left_at[number] == _epoch_of(
            self._followers[number]
        )


def _epoch_of(follower: Any) -> Any:
    return getattr(follower, "epoch", None)
