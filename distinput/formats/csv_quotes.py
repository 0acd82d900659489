"""Where CSV records end, which Arrow's parser does not tell.

Take the quotes in runs. An even run changes nothing. An odd run at the start of a field opens a quoted
field, or closes one that is open. Any other odd run leaves no field open, whatever came before it, and
that is what lets a reader find its footing in the middle of a file.
"""

import numpy as np

from distinput.formats.lines import NEWLINE, line_ends

RETURN = ord("\r")
QUOTE_HINT = "If quotation marks are only text, pass quote=None."
_BACKSLASH_HINT = "A backslash escapes nothing: in Spark, write the file with escape='\"'."


class Quotes:
    """The quoted fields of `data`, which begins a line.

    `opened` is the (negative) offset of a quote that is still open there. A quote that has been open
    for more than `reach` bytes counts as closed.
    """

    def __init__(
        self, data: bytes, delimiter: str, quote: str | None, opened: int | None = None, reach: int = 1 << 62
    ):
        self._data, self._delimiter, self._reach = data, ord(delimiter), reach
        self._bytes = np.frombuffer(data, np.uint8)
        quotes = np.flatnonzero(self._bytes == ord(quote)) if quote else np.empty(0, np.int64)
        firsts = np.flatnonzero(np.diff(quotes, prepend=-2) > 1)
        self._runs, self._lengths = quotes[firsts], np.diff(firsts, append=len(quotes))
        self._starts_field = self._separates(self._runs - 1)
        is_odd = self._lengths % 2 == 1
        # A made-up run stands for all that came before `data`.
        self._odd_runs = np.append(-1 if opened is None else opened, self._runs[is_odd])
        flips = np.append(opened is not None, self._starts_field[is_odd])
        count = np.cumsum(flips)
        follows_gap = np.diff(self._odd_runs, prepend=self._odd_runs[0]) > reach
        forgotten = np.maximum.accumulate(np.where(flips, (count - 1) * follows_gap, count))
        self._leaves_open = (count - forgotten) % 2 == 1

    def record_ends(self) -> np.ndarray:
        ends = line_ends(self._data)
        return ends[~self._is_quoted(ends - 1)] if self._leaves_open.any() else ends

    def still_open(self) -> int | None:
        """The `opened` of the bytes that follow."""
        return int(self._odd_runs[-1]) - len(self._data) if self._leaves_open[-1] else None

    def check(self) -> None:
        """Refuse what Arrow would read in a way that the writer may not have meant."""
        if self._leaves_open[-1]:
            raise ValueError(f"A quoted field is never closed. {self._hint()}")
        closes = np.where(self._lengths % 2, True, self._starts_field)
        closes &= self._is_quoted(self._runs) == self._lengths % 2
        if not self._separates((self._runs + self._lengths)[closes]).all():
            raise ValueError(
                f"Text follows a closing quote. Inside a quoted field, write a quote twice. {self._hint()}"
            )
        if b"\r" in self._data:
            returns = np.flatnonzero(self._bytes[:-1] == RETURN)
            following = self._bytes[returns + 1]
            if not self._is_quoted(returns[(following != NEWLINE) & (following != RETURN)]).all():
                raise ValueError(r"A \r stands alone outside quotes. Lines must end with \n or \r\n.")

    def _hint(self) -> str:
        is_escaped = (self._bytes[self._runs[self._runs > 0] - 1] == ord("\\")).any()
        return f"{_BACKSLASH_HINT} {QUOTE_HINT}" if is_escaped else QUOTE_HINT

    def _is_quoted(self, offsets: np.ndarray) -> np.ndarray:
        before = np.searchsorted(self._odd_runs, offsets) - 1
        return self._leaves_open[before] & (offsets - self._odd_runs[before] <= self._reach)

    def _separates(self, offsets: np.ndarray) -> np.ndarray:
        found = self._bytes.take(offsets, mode="clip")
        is_outside = (offsets < 0) | (offsets >= len(self._bytes))
        return is_outside | (found == self._delimiter) | (found == NEWLINE) | (found == RETURN)
