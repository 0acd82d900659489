"""The sweep's inputs, each made when a case first asks for it."""

import gzip
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks import make_data
from benchmarks.records import write_records
from benchmarks.workloads import CONTEXT, tokenize

_FILES = 4


@dataclass(frozen=True)
class Inputs:
    data: Path
    rows: int

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(0)

    @cached_property
    def numbers(self) -> np.ndarray:
        return np.arange(self.rows)

    @cached_property
    def vectors(self) -> np.ndarray:
        return self.rng.random((self.rows, 16), np.float32)

    @cached_property
    def mnist(self) -> dict[str, np.ndarray]:
        return {"image": self.rng.integers(0, 256, (self.rows, 28, 28), np.uint8), "label": self.numbers % 10}

    @cached_property
    def huge_rows(self) -> np.ndarray:
        return self.rng.integers(0, 256, (self.rows, 5_000_000), np.uint8)

    @cached_property
    def wide(self) -> dict[str, np.ndarray]:
        return {f"c{column}": self.rng.random(self.rows, np.float32) for column in range(200)}

    @cached_property
    def strings(self) -> np.ndarray:
        return np.array(make_data.code_lines(self.rng, self.rows), object)

    @cached_property
    def tokens(self) -> list[np.ndarray]:
        return list(map(tokenize, self.strings))

    @cached_property
    def labelled_tokens(self) -> list[dict[str, np.ndarray]]:
        return [{"ids": ids, "labels": -ids} for ids in self.tokens]

    @cached_property
    def npy(self) -> str:
        return self._files("vectors.npy", lambda path, _: np.save(path, self.vectors), count=1)[0]

    @cached_property
    def text(self) -> list[str]:
        return self._files("lines.txt", self._write_text)

    @cached_property
    def tiny_files(self) -> list[str]:
        return self._files("tiny.txt", self._write_text, count=self.rows)

    @cached_property
    def gzipped(self) -> list[str]:
        def write(path: Path, rows: int) -> None:
            self._write_text(path, rows)
            path.write_bytes(gzip.compress(path.read_bytes()))

        return self._files("lines.txt.gz", write)

    @cached_property
    def csv(self) -> list[str]:
        return self._files("table.csv", lambda path, rows: pyarrow.csv.write_csv(self._table(rows), path))

    @cached_property
    def jsonl(self) -> list[str]:
        def write(path: Path, rows: int) -> None:
            make_data.write_lines(path, map(json.dumps, self._table(rows).to_pylist()))

        return self._files("table.jsonl", write)

    @cached_property
    def chats(self) -> list[str]:
        def write(path: Path, rows: int) -> None:
            turns = ({"role": "user", "content": line} for line in make_data.code_lines(self.rng, rows))
            make_data.write_lines(path, (json.dumps({"messages": [turn] * 4}) for turn in turns))

        return self._files("chats.jsonl", write)

    @cached_property
    def token_files(self) -> list[str]:
        def write(path: Path, rows: int) -> None:
            self.rng.integers(0, 50_000, (rows, CONTEXT), np.uint16).tofile(path)

        return self._files("tokens.bin", write)

    @cached_property
    def parquet(self) -> list[str]:
        return self._files("table.parquet", lambda path, n: make_data.write_parquet(path, self._table(n)))

    @cached_property
    def tfrecord(self) -> list[str]:
        return self._files("a.tfrecord", lambda path, n: write_records(path, make_data.examples(self.rng, n)))

    @cached_property
    def tar(self) -> list[str]:
        def write(path: Path, rows: int) -> None:
            make_data.write_tar(path, ((f"{row}.bin", self.rng.bytes(1000)) for row in range(rows)))

        return self._files("samples.tar", write)

    def _table(self, rows: int) -> pa.Table:
        floats = {f"f{column}": self.rng.random(rows).round(4) for column in range(4)}
        return pa.table(floats | {f"i{column}": self.rng.integers(0, 100_000, rows) for column in range(4)})

    def _write_text(self, path: Path, rows: int) -> None:
        make_data.write_lines(path, make_data.code_lines(self.rng, rows))

    def _files(self, name: str, write: Callable[[Path, int], Any], count: int = _FILES) -> list[str]:
        paths = [self.data / "sweep" / str(self.rows) / f"{index}-{name}" for index in range(count)]
        for path in paths:
            make_data.write_once([path], lambda draft: write(draft, self.rows // count))
        return list(map(str, paths))
