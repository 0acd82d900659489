"""Augment a folder of photographs, and measure the channel means that a model would subtract.

Without --data, the classes are tiles of the two photographs that scikit-learn ships: china.jpg by
danielbuechele and flower.jpg by vultilion, both from Flickr, under CC BY 2.0. Needs the `examples` extra.
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import distinput as di

Example = dict[str, Any]

TILE = 96


def write_tiles(root: str) -> str:
    """A folder for each photograph, as ImageFolder would read them."""
    from sklearn.datasets import load_sample_images

    photos = load_sample_images()
    for name, photo in zip(photos.filenames, photos.images, strict=True):
        (folder := Path(root, Path(name).stem)).mkdir()
        for top, left in itertools.product(*(range(0, side - TILE, TILE // 2) for side in photo.shape[:2])):
            Image.fromarray(photo[top : top + TILE, left : left + TILE]).save(folder / f"{top}-{left}.jpg")
    return root


def image_batches(folder: str, size: int, batch_size: int) -> di.Dataset:
    def augment(file: Example, rng: np.random.Generator) -> Example:
        image = di.image.random_resized_crop(file["bytes"], size, rng=rng, flip=True)
        return {"path": file["path"], "image": image, "label": file["label"]}

    files = di.Dataset.from_files(folder, labels=True).shuffle(seed=0)
    return files.random_map(augment, seed=0).ignore_errors().batch(batch_size)


def sum_channel_means(stream: di.ReplicaStream) -> tuple[np.ndarray, int]:
    sums, images = np.zeros(3), 0
    for batch in stream:
        sums += batch["image"].mean(axis=(1, 2)).sum(axis=0)
        images += len(batch["image"])
    return sums, images


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder or URL with a folder of images for each class")
    parser.add_argument("--size", type=int, default=64, help="the side of a crop")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args(argv)

    with tempfile.TemporaryDirectory() as scratch, di.Strategy(num_replicas=2) as strategy:
        dataset = image_batches(args.data or write_tiles(scratch), args.size, args.batch_size)
        dist = strategy.distribute_dataset(dataset)
        for epoch in range(args.epochs):  # Each has its own order and its own crops.
            sums, images = strategy.reduce("sum", strategy.run(sum_channel_means, args=(dist,)))
            print(f"Epoch {epoch}: {images} images, mean RGB {(sums / images).round(2).tolist()}")


if __name__ == "__main__":
    main()
