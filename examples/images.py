"""Decode, crop and flip JPEGs from tar shards, and measure the channel means that a model would subtract.

Without --data, the shards hold tiles of the two photographs that scikit-learn ships: china.jpg by
danielbuechele and flower.jpg by vultilion, both from Flickr, under CC BY 2.0. Needs the `examples` extra.
"""

import argparse
import io
import itertools
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import distinput as di

Example = dict[str, Any]

TILE = 96


def write_shards(folder: str) -> str:
    """One WebDataset shard for each photograph, whose number is the label."""
    from sklearn.datasets import load_sample_images

    for label, photo in enumerate(load_sample_images().images):
        corners = itertools.product(*(range(0, side - TILE, TILE // 2) for side in photo.shape[:2]))
        with tarfile.open(Path(folder, f"shard-{label}.tar"), "w") as shard:
            for top, left in corners:
                jpeg = io.BytesIO()
                Image.fromarray(photo[top : top + TILE, left : left + TILE]).save(jpeg, "JPEG")
                for extension, content in ("jpg", jpeg.getvalue()), ("cls", b"%d" % label):
                    member = tarfile.TarInfo(f"{label}-{top}-{left}.{extension}")
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))
    return folder


def image_batches(shards: str, size: int, batch_size: int) -> di.Dataset:
    def decode(sample: Example) -> Example:
        image = Image.open(io.BytesIO(sample["jpg"])).convert("RGB")
        image = ImageOps.cover(image, (size * 8 // 7,) * 2)  # Leaves a margin to crop from.
        return {"key": sample["__key__"], "image": np.asarray(image), "label": int(sample["cls"])}

    def crop_and_flip(example: Example, rng: np.random.Generator) -> Example:
        top, left = (rng.integers(side - size + 1) for side in example["image"].shape[:2])
        crop = example["image"][top : top + size, left : left + size]
        return {**example, "image": crop[:, ::-1] if rng.random() < 0.5 else crop}

    # Shuffling comes first, so that its window holds JPEGs and not pixels.
    samples = di.Dataset.from_tar(shards).shuffle(1024, seed=0)
    return samples.map(decode).random_map(crop_and_flip, seed=0).batch(batch_size)


def sum_channel_means(stream: di.ReplicaStream) -> tuple[np.ndarray, int]:
    sums, images = np.zeros(3), 0
    for batch in stream:
        sums += batch["image"].mean(axis=(1, 2)).sum(axis=0)
        images += len(batch["image"])
    return sums, images


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder, glob or URL of tar shards with .jpg and .cls members")
    parser.add_argument("--size", type=int, default=64, help="the side of a crop")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args(argv)

    with tempfile.TemporaryDirectory() as scratch, di.Strategy(num_replicas=2) as strategy:
        dataset = image_batches(args.data or write_shards(scratch), args.size, args.batch_size)
        dist = strategy.distribute_dataset(dataset)
        for epoch in range(args.epochs):  # Each has its own order and its own crops.
            sums, images = strategy.reduce("sum", strategy.run(sum_channel_means, args=(dist,)))
            print(f"Epoch {epoch}: {images} images, mean RGB {(sums / images).round(2).tolist()}")


if __name__ == "__main__":
    main()
