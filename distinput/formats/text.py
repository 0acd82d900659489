"""Text files: a `str` for each line."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from distinput.formats.base import BadRecord, Lines, Records
from distinput.formats.io.files import File
from distinput.formats.isolate import isolate
from distinput.formats.lines import Chunk, LineFormat, decode
from distinput.spec import ArraySpec


class TextFormat(LineFormat):
    name = "from_text"

    def __init__(self, encoding: str = "utf-8"):
        super().__init__(encoding)

    def spec(self) -> ArraySpec:
        return ArraySpec((), np.dtype(object))

    def settings(self) -> dict[str, Any]:
        return {"encoding": self.encoding}

    def read(self, file: File, start: int, stop: int | None) -> Iterator[Records | BadRecord]:
        for chunk in self._chunks(file, start, stop):
            yield from isolate(partial(_lines, chunk), chunk.positions)


def _lines(chunk: Chunk, first: int, stop: int) -> Lines:
    text = decode(chunk.data[chunk.starts[first] : chunk.ends[stop - 1]])
    text = text.replace("\r\n", "\n") if "\r" in text else text
    return Lines(text if text.endswith("\n") else text + "\n", stop - first)
