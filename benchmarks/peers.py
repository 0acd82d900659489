"""The other loaders, each tuned as a practised user would tune it.

Each takes a workload and returns its `Epoch`, or raises `NotImplementedError` if it cannot run it fairly.
TensorFlow's interpreter imports this, so only NumPy is imported at the top.
"""

import asyncio
import io
import math
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import accumulate, chain, count
from typing import Any, NamedTuple

import numpy as np

from benchmarks.markdown import Figure
from benchmarks.settings import REPLICAS, WORKERS
from benchmarks.slow_store import BUCKET, endpoint
from benchmarks.timing import Epoch, examples_per_second, loop_over, rows_in
from benchmarks.workloads import (
    CONTEXT,
    PHOTO_WINDOW,
    SHARDS,
    SIDE,
    TABLE_WINDOW,
    Workload,
    decode,
    pad,
    tokenize,
)

# torch's workers start soonest, and take least memory, when they are forked.
LOADER_OPTIONS = {"num_workers": WORKERS, "persistent_workers": True, "multiprocessing_context": "fork"}
_CARRIED = ("steps", "arrays", "table", "text", "images", "cloud-table")  # what `Workload.by_hand` has


def torch_loader(workload: Workload) -> Epoch:
    """Over webdataset and Pillow, memory maps, obstore, or the hand-written workers."""
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    class Batches(IterableDataset):
        def __iter__(self) -> Iterator[Any]:
            worker: Any = get_worker_info()
            return workload.by_hand(worker.id)

    loader = partial(DataLoader, **LOADER_OPTIONS)
    match workload.name:
        case "photos" | "cloud-photos":
            from webdataset import WebDataset

            urls = workload.sources("tar")
            urls = [url.replace("s3:/", endpoint()) for url in urls] if workload.is_remote else urls
            samples = WebDataset(urls, shardshuffle=SHARDS).shuffle(PHOTO_WINDOW)
            batches = loader(samples.map(lambda sample: augment_by_pillow(sample["jpg"])), workload.batch)
        case "tokens":
            files = [np.memmap(path, np.int16, "r").reshape(-1, CONTEXT) for path in workload.files("bin")]
            batches = loader(
                range(workload.examples),
                workload.batch,
                shuffle=True,
                collate_fn=lambda rows: np.stack([files[row % SHARDS][row // SHARDS] for row in rows]),
            )
        case "cloud-objects":
            keys = [f"objects/{path.name}" for path in workload.objects()]
            batches = loader(keys, workload.batch, shuffle=True, collate_fn=lambda k: asyncio.run(_fetch(k)))
        case "cloud-table":  # Forty small tensors a batch would each take a shared memory segment.
            batches = loader(Batches(), None, collate_fn=lambda batch: batch)
        case name if name in _CARRIED:
            batches = loader(Batches(), None)
        case _:
            raise NotImplementedError
    return lambda: batches


def tf_data(workload: Workload) -> Epoch:
    return _epochs_of(_tf_pipeline(workload), workload)


def tf_distribute(workload: Workload) -> Epoch:
    import tensorflow as tf

    dataset = _tf_pipeline(workload)
    strategy = tf.distribute.MirroredStrategy([f"CPU:{replica}" for replica in range(REPLICAS)])
    steps = strategy.experimental_distribute_dataset(dataset)
    return _epochs_of(chain.from_iterable(map(strategy.experimental_local_results, steps)), workload)


def _epochs_of(endless: Iterable[Any], workload: Workload) -> Epoch:
    """An epoch's worth of rows at a time, for loaders that take seconds to begin or end an iterator."""
    totals, read, wanted = accumulate(map(rows_in, endless)), 0, 0

    def epoch() -> Iterator[range]:
        nonlocal read, wanted
        wanted += workload.examples
        while read < wanted:
            read = next(totals)
        yield range(workload.examples)

    return epoch


def ray_data(workload: Workload) -> Epoch:
    import ray.data

    from distinput.runtime.cluster import embedded

    if workload.name not in _CARRIED or workload.is_remote:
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
            dataset, window = ray.data.read_parquet(workload.files("parquet")), TABLE_WINDOW
        case "text":
            dataset = ray.data.read_text(workload.files("txt")).map_batches(
                lambda batch: {"x": pad([tokenize(line) for line in batch["text"]])}, batch_size=size
            )
        case "images":
            dataset = ray.data.read_webdataset(workload.files("tar"), decoder=None).map_batches(
                lambda batch: {"x": np.stack([*map(decode, batch["jpg"])])}, batch_size=size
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
            epochs = (workload.by_hand(self.share.start, self.share.step) for _ in count())
            return BatchIterator(chain.from_iterable(epochs))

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

    if workload.name not in _CARRIED:
        raise NotImplementedError
    flags.FLAGS.mark_as_parsed()
    options = grain.MultiprocessingOptions(num_workers=WORKERS, per_worker_buffer_size=4)
    return _epochs_of(Batches().mp_prefetch(options), workload)


class Peer(NamedTuple):
    build: Callable[[Workload], Epoch]
    package: str


PEERS = {
    "tf.distribute": Peer(tf_distribute, "tensorflow"),
    "torch": Peer(torch_loader, "torch"),
    "ray.data": Peer(ray_data, "ray"),
    "grain": Peer(grain_loader, "grain"),
    "tf.data": Peer(tf_data, "tensorflow"),
}


def peer_rate(peer: str, workload: Workload) -> Figure:
    if not find_spec(PEERS[peer].package):
        return "missing"
    try:
        return examples_per_second(loop_over(PEERS[peer].build(workload)), workload.examples)
    except NotImplementedError:
        return "n/a"


def augment_by_pillow(jpeg: bytes) -> np.ndarray:
    """The calls that torchvision's RandomResizedCrop and RandomHorizontalFlip make."""
    from PIL import Image

    image = Image.open(io.BytesIO(jpeg)).convert("RGB")
    width, height = image.size
    for _ in range(10):
        area, aspect = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        sides = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if sides[0] <= width and sides[1] <= height:
            left, top = random.randint(0, width - sides[0]), random.randint(0, height - sides[1])
            image = image.crop((left, top, left + sides[0], top + sides[1]))
            break
    image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    return np.array(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.getrandbits(1) else image)


async def _fetch(keys: list[str]) -> list[bytes]:
    """A batch of objects, with all their requests in flight together."""
    from obstore.store import S3Store

    async def read(key: str) -> bytes:
        return bytes(await (await store.get_async(key)).bytes_async())

    store = S3Store(BUCKET)
    return await asyncio.gather(*(read(key) for key in keys))


def _tf_pipeline(workload: Workload) -> Any:
    import tensorflow as tf

    def tokenize_all(lines: Any) -> Any:
        characters = tf.strings.bytes_split(tf.strings.substr(lines, 0, 128))
        codes = tf.io.decode_raw(characters.flat_values, tf.uint8)[:, 0]
        return characters.with_flat_values(tf.cast(codes, tf.int32)).to_tensor()

    def decode_crop(jpeg: Any) -> Any:
        crop = [75, 138, 224, 224]
        return tf.io.decode_and_crop_jpeg(jpeg, crop, 3, fancy_upscaling=False, dct_method="INTEGER_FAST")

    def decode_random_crop(jpeg: Any) -> Any:
        corner, sides, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(jpeg),
            bounding_boxes=[[[0.0, 0.0, 1.0, 1.0]]],
            min_object_covered=0,
            area_range=(0.08, 1),
            max_attempts=10,
        )
        crop = tf.io.decode_and_crop_jpeg(jpeg, [corner[0], corner[1], sides[0], sides[1]], 3)
        return tf.image.random_flip_left_right(tf.cast(tf.image.resize(crop, (SIDE, SIDE)), tf.uint8))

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
        case "photos":
            jpegs = tf.data.TFRecordDataset(workload.files("tfrecord")).shuffle(PHOTO_WINDOW)
            dataset = jpegs.map(decode_random_crop, auto).batch(size)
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
    return dataset.repeat().prefetch(auto)
