"""The workloads' input files: 1.8 GB at scale 1."""

import io
import json
import sysconfig
import tarfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.random import Generator

from benchmarks.records import Example, write_records
from benchmarks.workloads import CONTEXT, SHARDS, TABLE_WINDOW, Workload


def make_data(workload: Workload) -> None:
    """Write the workload's files, unless they are all there."""
    if workload.name == "steps":
        return
    rng, rows = np.random.default_rng(0), workload.examples // SHARDS
    if workload.name == "arrays":
        shape = (workload.examples, 224, 224, 3)
        write_once([workload.npy], lambda path: np.save(path, rng.integers(0, 256, shape, dtype=np.uint8)))
        return
    if workload.input == "objects":
        if not all(map(Path.exists, paths := workload.objects())):
            for path, jpeg in zip(paths, _jpegs(rng, len(paths)), strict=True):
                write_whole([path], partial(Path.write_bytes, data=jpeg))
        return

    def images(tar: Path, tfrecord: Path) -> None:
        jpegs, shard = list(_jpegs(rng, rows)), tar.stem.rpartition("-")[2]
        write_tar(tar, ((f"{shard}_{index}.jpg", jpeg) for index, jpeg in enumerate(jpegs)))
        write_records(tfrecord, jpegs)

    writers: dict[str, tuple[list[str], Callable[..., Any]]] = {
        "table": (["parquet"], lambda path: write_parquet(path, click_columns(rng, rows))),
        "text": (["txt"], lambda path: write_lines(path, code_lines(rng, rows))),
        "images": (["tar", "tfrecord"], images),
        "examples": (["tfrecord"], lambda path: write_records(path, examples(rng, rows))),
        "tokens": (["bin"], lambda path: rng.integers(0, 50_257, rows * CONTEXT, np.uint16).tofile(path)),
    }
    suffixes, write = writers[workload.input]
    shards = [list(map(Path, paths)) for paths in zip(*map(workload.files, suffixes), strict=True)]
    if not all(path.exists() for paths in shards for path in paths):
        for paths in shards:  # All of them, since each goes on from the random numbers of the one before.
            write_whole(paths, write)


def make_documents(folder: Path, rows: int) -> list[str]:
    """Compressed JSON Lines files, each of `rows` documents of about 2 kB."""

    def write(shard: int, path: Path) -> None:
        rng = np.random.default_rng(shard)
        with pa.CompressedOutputStream(str(path), "zstd") as file:
            for row in range(rows):
                file.write(json.dumps({"id": row, "text": "\n".join(code_lines(rng, 50))}).encode() + b"\n")

    paths = [folder / f"documents-{shard}.jsonl.zst" for shard in range(SHARDS)]
    for shard, path in enumerate(paths):
        write_once([path], partial(write, shard))
    return list(map(str, paths))


def write_once(paths: list[Path], write: Callable[..., Any]) -> None:
    if not all(map(Path.exists, paths)):
        write_whole(paths, write)


def write_whole(paths: list[Path], write: Callable[..., Any]) -> None:
    """An interrupted run must not leave half a file for the next to reuse."""
    drafts = [path.with_name(f"draft-{path.name}") for path in paths]
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    write(*drafts)
    for draft, path in zip(drafts, paths, strict=True):
        draft.replace(path)


def write_parquet(path: Path, columns: dict[str, Any]) -> None:
    pq.write_table(pa.table(columns), path, row_group_size=TABLE_WINDOW)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")


def write_tar(path: Path, members: Iterable[tuple[str, bytes]]) -> None:
    with tarfile.open(path, "w") as tar:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def click_columns(rng: Generator, rows: int) -> dict[str, np.ndarray]:
    dense = {f"f{i}": rng.random(rows, dtype=np.float32) for i in range(13)}
    categories = {f"c{i}": rng.zipf(1.3, rows) % 100_000 for i in range(26)}
    return {**dense, **categories, "label": rng.integers(0, 2, rows)}


def code_lines(rng: Generator, rows: int) -> list[str]:
    lines = _standard_library_lines()
    return [lines[index] for index in rng.integers(0, len(lines), rows)]


def examples(rng: Generator, rows: int) -> Iterator[bytes]:
    for _ in range(rows):
        example = Example()
        features = example.features.feature
        features["dense"].float_list.value.extend(rng.random(13).tolist())
        features["ids"].int64_list.value.extend(rng.integers(0, 100_000, 26).tolist())
        features["label"].int64_list.value.append(int(rng.integers(0, 2)))
        yield example.SerializeToString()


@cache
def _standard_library_lines() -> list[str]:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return [line for source in sources for line in source.read_text("utf-8").split("\n") if line.strip()]


def _jpegs(rng: Generator, count: int) -> Iterator[bytes]:
    from PIL import Image
    from skimage import data

    photos = [Image.fromarray(load()) for load in (data.astronaut, data.coffee, data.chelsea, data.rocket)]
    for index in range(count):
        photo, jpeg = photos[index % len(photos)], io.BytesIO()
        left, top = rng.integers(0, 60, 2).tolist()
        photo.crop((left, top, *photo.size)).resize((500, 375)).save(jpeg, "JPEG", quality=90)
        yield jpeg.getvalue()
