"""The other loaders, each tuned as a practised user would tune it.

Each takes a workload and returns its `Epoch`, or raises `NotImplementedError` if it cannot run it fairly.
"""

import multiprocessing
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.timing import Epoch, rows_in
from benchmarks.workloads import (
    REPLICAS,
    SHUFFLE_WINDOW,
    WORKERS,
    Workload,
    decode,
    pad,
    read_member,
    tokenize,
)


def bare(workload: Workload) -> Epoch:
    """The same work in plain processes, with nothing delivered."""
    pool = multiprocessing.Pool(WORKERS)
    return lambda: map(range, pool.map(partial(_count_share, workload), range(WORKERS)))


def torch_loader(workload: Workload) -> Epoch:
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    class Batches(IterableDataset):
        def __iter__(self) -> Iterator[Any]:
            worker: Any = get_worker_info()
            return workload.by_hand(worker.id)

    next(workload.by_hand(0))  # Refuses an unsupported workload here, not in a worker.
    loader = DataLoader(Batches(), batch_size=None, num_workers=WORKERS, persistent_workers=True)
    return lambda: loader


def tf_data(workload: Workload) -> Epoch:
    dataset = _tf_pipeline(workload)
    return lambda: dataset


def tf_distribute(workload: Workload) -> Epoch:
    import tensorflow as tf

    dataset = _tf_pipeline(workload)
    strategy = tf.distribute.MirroredStrategy([f"CPU:{replica}" for replica in range(REPLICAS)])
    steps = strategy.experimental_distribute_dataset(dataset)
    return lambda: (batch for step in steps for batch in strategy.experimental_local_results(step))


def ray_data(workload: Workload) -> Epoch:
    import ray.data

    from distinput.runtime.cluster import embedded

    if workload.name == "examples":
        raise NotImplementedError
    embedded.acquire()  # `ray.init` would listen on the outward interface.
    ray.data.DataContext.get_current().enable_progress_bars = False
    size, window = workload.batch, None
    match workload.name:
        case "steps":
            dataset = ray.data.range(workload.examples)
        case "arrays":
            dataset, window = ray.data.from_numpy(np.array_split(np.load(workload.npy), 32)), 512
        case "table":
            dataset, window = ray.data.read_parquet(workload.files("parquet")), SHUFFLE_WINDOW
        case "text":
            dataset = ray.data.read_text(workload.files("txt")).map_batches(
                lambda batch: {"x": pad([tokenize(line) for line in batch["text"]])}, batch_size=size
            )
        case "images":
            dataset = ray.data.read_webdataset(workload.files("tar"), decoder=None).map_batches(
                lambda batch: {"x": _decode_all(batch["jpg"])}, batch_size=size
            )
    return lambda: dataset.iter_batches(batch_size=size, prefetch_batches=2, local_shuffle_buffer_size=window)


def grain_loader(workload: Workload) -> Epoch:
    """Grain's transport around the hand-written workers, since its per-element path is slower."""
    import grain
    from absl import flags

    class Batches(grain.IterDataset):
        share = slice(0, None, 1)

        def set_slice(self, share: slice, sequential_slice: bool = False) -> None:
            self.share = share

        def __iter__(self) -> Any:
            return BatchIterator(workload.by_hand(self.share.start, self.share.step))

    class BatchIterator(grain.DatasetIterator):
        def __init__(self, batches: Iterator[Any]):
            super().__init__()
            self.batches = batches

        def __next__(self) -> Any:
            return next(self.batches)

        def get_state(self) -> dict[str, Any]:
            return {}

        def set_state(self, state: dict[str, Any]) -> None:
            pass

    flags.FLAGS.mark_as_parsed()
    next(workload.by_hand(0))
    options = grain.MultiprocessingOptions(num_workers=WORKERS, per_worker_buffer_size=4)
    return lambda: Batches().mp_prefetch(options)


def spdl_pipeline(workload: Workload) -> Epoch:
    from spdl.pipeline import PipelineBuilder

    if workload.name != "images":  # Its threads gain only where the work releases the GIL.
        raise NotImplementedError

    def jpegs() -> Iterator[bytes]:
        for path in workload.files("tar"):
            with tarfile.open(path) as tar:
                yield from (read_member(tar, member) for member in tar)

    def epoch() -> Iterator[np.ndarray]:
        builder = PipelineBuilder().add_source(jpegs()).aggregate(workload.batch)
        pipeline = builder.pipe(_decode_all, concurrency=WORKERS).add_sink(4).build(num_threads=WORKERS + 1)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch


class Peer(NamedTuple):
    build: Callable[[Workload], Epoch]
    package: str
    note: str = ""  # why it is not a distributed peer


PEERS = {
    "tf.distribute": Peer(tf_distribute, "tensorflow"),
    "torch": Peer(torch_loader, "torch"),
    "ray.data": Peer(ray_data, "ray"),
    "grain": Peer(grain_loader, "grain"),
    "spdl": Peer(spdl_pipeline, "spdl", "threads, one process"),
    "tf.data": Peer(tf_data, "tensorflow", "one process, nothing distributed"),
    "bare": Peer(bare, "numpy", "two processes, nothing delivered"),
}


def _count_share(workload: Workload, worker: int) -> int:
    return sum(map(rows_in, workload.by_hand(worker)))


def _decode_all(jpegs: Any) -> np.ndarray:
    return np.stack([decode(jpeg) for jpeg in jpegs])


def _tf_pipeline(workload: Workload) -> Any:
    import tensorflow as tf

    def tokenize_all(lines: Any) -> Any:
        characters = tf.strings.bytes_split(tf.strings.substr(lines, 0, 128))
        codes = tf.io.decode_raw(characters.flat_values, tf.uint8)[:, 0]
        return characters.with_flat_values(tf.cast(codes, tf.int32)).to_tensor()

    def decode_crop(jpeg: Any) -> Any:
        crop = [75, 138, 224, 224]
        return tf.io.decode_and_crop_jpeg(jpeg, crop, 3, fancy_upscaling=False, dct_method="INTEGER_FAST")

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * REPLICAS)
    size, auto = workload.batch, tf.data.AUTOTUNE
    match workload.name:
        case "steps":
            dataset = tf.data.Dataset.range(workload.examples).batch(size)
        case "arrays":
            array = tf.constant(np.load(workload.npy))
            indices = tf.data.Dataset.range(len(array)).shuffle(len(array)).batch(size)
            dataset = indices.map(lambda rows: tf.gather(array, rows), auto)
        case "text":
            dataset = tf.data.TextLineDataset(workload.files("txt")).batch(size).map(tokenize_all, auto)
        case "images":
            dataset = tf.data.TFRecordDataset(workload.files("tfrecord")).map(decode_crop, auto).batch(size)
        case "examples":
            features = {
                "dense": tf.io.FixedLenFeature([13], tf.float32),
                "ids": tf.io.FixedLenFeature([26], tf.int64),
                "label": tf.io.FixedLenFeature([], tf.int64),
            }
            batches = tf.data.TFRecordDataset(workload.files("tfrecord")).batch(size)
            dataset = batches.map(lambda records: tf.io.parse_example(records, features), auto)
        case _:
            raise NotImplementedError
    return dataset.prefetch(auto)
