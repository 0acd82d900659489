"""The six workloads. TensorFlow's interpreter imports this too, so only NumPy is imported at the top."""

import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.settings import scaled

WORKERS, REPLICAS, SHARDS = 2, 4, 8
SHUFFLE_WINDOW = 65_536


class Definition(NamedTuple):
    examples: int
    batch: int
    target: float  # as a multiple of the best distributed peer


WORKLOADS = {
    "steps": Definition(262_144, 128, 10),
    "arrays": Definition(4096, 128, 3),
    "table": Definition(2_097_152, 4096, 3),
    "text": Definition(1_048_576, 256, 2.5),
    "images": Definition(4096, 128, 1),
    "examples": Definition(262_144, 1024, 2),
}


@dataclass(frozen=True)
class Workload:
    name: str
    data: Path
    scale: float

    @property
    def batch(self) -> int:
        return WORKLOADS[self.name].batch

    @property
    def examples(self) -> int:
        return SHARDS * scaled(WORKLOADS[self.name].examples // SHARDS, self.scale, least=4)

    @property
    def folder(self) -> Path:
        return self.data if self.scale == 1 else self.data / f"scale-{self.scale:g}"

    @property
    def npy(self) -> Path:
        return self.folder / "arrays.npy"

    def files(self, suffix: str) -> list[str]:
        return [str(self.folder / f"{self.name}-{shard}.{suffix}") for shard in range(SHARDS)]

    def dataset(self) -> Any:
        """The workload in distinput."""
        from distinput import Dataset

        match self.name:
            case "steps":
                return Dataset.range(self.examples).batch(self.batch)
            case "arrays":
                return Dataset.from_npy(self.npy).shuffle().batch(self.batch)
            case "table":
                return Dataset.from_parquet(self.files("parquet")).shuffle(SHUFFLE_WINDOW).batch(self.batch)
            case "text":
                return Dataset.from_text(self.files("txt")).map(tokenize).padded_batch(self.batch)
            case "images":
                return Dataset.from_tar(self.files("tar")).map(lambda s: decode(s["jpg"])).batch(self.batch)
        return Dataset.from_tfrecord(self.files("tfrecord"), example_features()).batch(self.batch)

    def by_hand(self, worker: int, workers: int = WORKERS) -> Iterator[Any]:
        """One worker's batches, vectorised by hand, for the peers that only carry batches."""
        size, rng, share = self.batch, np.random.default_rng(worker), slice(worker, None, workers)
        match self.name:
            case "steps":
                yield from chunks(np.arange(worker, self.examples, workers), size)
            case "arrays":
                array = np.load(self.npy, mmap_mode="r")
                for rows in chunks(rng.permutation(np.arange(worker, len(array), workers)), size):
                    yield np.asarray(array[rows])
            case "table":
                import pyarrow.parquet as pq

                for path in self.files("parquet")[share]:
                    for block in pq.ParquetFile(path).iter_batches(SHUFFLE_WINDOW, use_threads=False):
                        order = rng.permutation(len(block))
                        columns = {name: block[name].to_numpy()[order] for name in block.schema.names}
                        yield from column_chunks(columns, size)
            case "text":
                for path in self.files("txt")[share]:
                    for lines in chunks(read_lines(path), size):
                        yield pad([tokenize(line) for line in lines])
            case "images":
                for path in self.files("tar")[share]:
                    with tarfile.open(path) as tar:
                        for members in chunks(tar.getmembers(), size):
                            yield np.stack([decode(read_member(tar, member)) for member in members])
            case _:
                raise NotImplementedError


def example_features() -> dict[str, Any]:
    from distinput import Feature

    return {"dense": Feature(np.float32, (13,)), "ids": Feature(np.int64, (26,)), "label": Feature(np.int64)}


def decode(jpeg: bytes) -> np.ndarray:
    import simplejpeg

    return simplejpeg.decode_jpeg(jpeg, fastdct=True)[75:299, 138:362]


def tokenize(line: str) -> np.ndarray:
    return np.frombuffer(line.encode(), np.uint8)[:128].astype(np.int32)


def pad(rows: Sequence[np.ndarray]) -> np.ndarray:
    lengths = np.fromiter(map(len, rows), int, len(rows))
    batch = np.zeros((len(rows), lengths.max()), np.int32)
    batch[np.arange(batch.shape[1]) < lengths[:, None]] = np.concatenate(rows)
    return batch


def chunks(items: Any, size: int) -> Iterator[Any]:
    return (items[start : start + size] for start in range(0, len(items), size))


def column_chunks(columns: dict[str, Any], size: int) -> Iterator[dict[str, Any]]:
    for start in range(0, len(next(iter(columns.values()))), size):
        yield {name: column[start : start + size] for name, column in columns.items()}


def read_lines(path: str) -> list[str]:
    return Path(path).read_text("utf-8").split("\n")[:-1]


def read_member(tar: Any, member: tarfile.TarInfo) -> bytes:
    return tar.extractfile(member).read()
