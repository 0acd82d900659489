"""The workloads. TensorFlow's interpreter imports this too, so only NumPy is imported at the top."""

import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.settings import WORKERS, Settings
from benchmarks.slow_store import BUCKET, endpoint

SHARDS, SIDE, CONTEXT = 8, 224, 2048
TABLE_WINDOW, PHOTO_WINDOW = 65_536, 1000


class Definition(NamedTuple):
    input: str  # what its files are called
    examples: int
    batch: int
    best_peers: tuple[str, ...]


WORKLOADS = {
    "steps": Definition("", 262_144, 128, ("grain",)),
    "arrays": Definition("arrays", 4096, 128, ("ray.data",)),
    "table": Definition("table", 2_097_152, 4096, ("ray.data",)),
    "text": Definition("text", 1_048_576, 256, ("grain",)),
    "images": Definition("images", 4096, 128, ("tf.distribute",)),
    "examples": Definition("examples", 262_144, 1024, ("tf.distribute",)),
    "photos": Definition("images", 4096, 128, ("torch", "tf.data")),
    "tokens": Definition("tokens", 65_536, 64, ("torch",)),
    "cloud-photos": Definition("images", 4096, 128, ("torch",)),
    "cloud-table": Definition("table", 2_097_152, 4096, ("torch",)),
    "cloud-objects": Definition("objects", 4096, 128, ("torch",)),
}


@dataclass(frozen=True)
class Workload:
    name: str
    settings: Settings

    @property
    def input(self) -> str:
        return WORKLOADS[self.name].input

    @property
    def batch(self) -> int:
        return WORKLOADS[self.name].batch

    @property
    def examples(self) -> int:
        return SHARDS * self.settings.scaled(WORKLOADS[self.name].examples // SHARDS)

    @property
    def is_remote(self) -> bool:
        return self.name.startswith("cloud-")

    @property
    def folder(self) -> Path:
        data, scale = self.settings.data, self.settings.scale
        return data if scale == 1 else data / f"scale-{scale:g}"

    @property
    def npy(self) -> Path:
        return self.folder / "arrays.npy"

    def files(self, suffix: str) -> list[str]:
        return [str(self.folder / f"{self.input}-{shard}.{suffix}") for shard in range(SHARDS)]

    def sources(self, suffix: str) -> list[str]:
        """The files, in the slow store if the workload is remote."""
        return [url_of(file) if self.is_remote else file for file in self.files(suffix)]

    def objects(self) -> list[Path]:
        rows = range(self.examples // SHARDS)
        return [self.folder / "objects" / f"{shard}_{row}.jpg" for shard in range(SHARDS) for row in rows]

    def dataset(self) -> Any:
        """The workload in distinput."""
        from distinput import Dataset

        match self.name.removeprefix("cloud-"):
            case "steps":
                examples = Dataset.range(self.examples)
            case "arrays":
                examples = Dataset.from_npy(self.npy).shuffle()
            case "table":
                examples = Dataset.from_parquet(self.sources("parquet")).shuffle(TABLE_WINDOW)
            case "text":
                return Dataset.from_text(self.files("txt")).map(tokenize).padded_batch(self.batch)
            case "images":
                examples = Dataset.from_tar(self.files("tar")).map(lambda sample: decode(sample["jpg"]))
            case "examples":
                examples = Dataset.from_tfrecord(self.files("tfrecord"), example_features())
            case "photos":
                examples = Dataset.from_tar(self.sources("tar")).shuffle(PHOTO_WINDOW).random_map(augment)
            case "tokens":
                examples = Dataset.from_tokens(self.files("bin"), CONTEXT, dtype="uint16").shuffle()
            case "objects":
                examples = Dataset.from_files(url_of("objects")).shuffle().map(lambda file: file["bytes"])
        return examples.batch(self.batch)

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
            case "table" | "cloud-table":
                import pyarrow.parquet as pq
                from pyarrow.fs import S3FileSystem

                store = S3FileSystem(endpoint_override=endpoint()) if self.is_remote else None
                # Threads and reading ahead pay only where there is a wait.
                for path in self.sources("parquet")[share]:
                    file = pq.ParquetFile(
                        path.removeprefix("s3://"), filesystem=store, pre_buffer=self.is_remote
                    )
                    for block in file.iter_batches(TABLE_WINDOW, use_threads=self.is_remote):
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


def url_of(file: str) -> str:
    return f"s3://{BUCKET}/{Path(file).name}"


def example_features() -> dict[str, Any]:
    from distinput import Feature

    return {"dense": Feature(np.float32, (13,)), "ids": Feature(np.int64, (26,)), "label": Feature(np.int64)}


def decode(jpeg: bytes) -> np.ndarray:
    import simplejpeg

    return simplejpeg.decode_jpeg(jpeg, fastdct=True)[75:299, 138:362]


def augment(sample: dict[str, Any], rng: np.random.Generator) -> np.ndarray:
    from distinput.image import random_resized_crop

    return random_resized_crop(sample["jpg"], SIDE, rng=rng, flip=True)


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
