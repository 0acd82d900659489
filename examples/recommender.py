"""Learn item embeddings from clicks in Parquet. Each replica reads its own stream, and all-reduces gradients.

A row has `history` (a list of item numbers), `item` (the one shown) and `clicked`. Without --data the rows
are synthetic: each user has a favourite genre, and mostly clicks on that.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import distinput as di

Batch = dict[str, Any]

COLUMNS = ["history", "item", "clicked"]
BATCH_SIZE = 512
DIMENSIONS = 8
GENRES = 4


def write_synthetic_clicks(folder: str, items: int) -> str:
    """Files of uneven sizes, as logs are. An item's genre is its number modulo `GENRES`."""
    rng = np.random.default_rng(0)
    for name, rows in ("train/0", 12_000), ("train/1", 5_000), ("train/2", 700), ("validation/0", 3_001):
        favourites, shown = rng.integers(GENRES, size=rows), rng.integers(items, size=rows)
        history = [rng.choice(np.arange(genre, items, GENRES), rng.integers(1, 10)) for genre in favourites]
        clicked = rng.random(rows) < np.where(shown % GENRES == favourites, 0.9, 0.1)
        path = Path(folder, f"{name}.parquet")
        path.parent.mkdir(exist_ok=True)
        pq.write_table(pa.table([history, shown, clicked], COLUMNS), path, row_group_size=1_000)
    return folder


def loss_and_gradient(embeddings: np.ndarray, batch: Batch) -> tuple[float, np.ndarray]:
    """Summed over the rows. A user is the mean embedding of their history, and a logit a dot product."""
    history: di.Ragged = batch["history"]
    owners = np.repeat(np.arange(len(history)), history.lengths)
    shares = 1 / history.lengths[owners, None]
    users, items = np.zeros((len(history), DIMENSIONS)), embeddings[batch["item"]]
    np.add.at(users, owners, embeddings[history.values] * shares)
    logits = (users * items).sum(axis=1)

    errors = (1 / (1 + np.exp(-logits)) - batch["clicked"])[:, None]
    gradient = np.zeros_like(embeddings)
    np.add.at(gradient, batch["item"], errors * users)
    np.add.at(gradient, history.values, (errors * items)[owners] * shares)
    return (np.logaddexp(0, logits) - batch["clicked"] * logits).sum(), gradient


def train_epoch(embeddings: np.ndarray, stream: di.ReplicaStream, learning_rate: float) -> np.ndarray:
    all_reduce = di.get_replica_context().all_reduce
    # A replica that runs dry gets batches of no rows, so all of them reach every all-reduce.
    for step in stream.steps():
        _, gradient = loss_and_gradient(embeddings, step.value)
        embeddings = embeddings - learning_rate * all_reduce("sum", gradient) / step.count
    return embeddings


def validate(embeddings: np.ndarray, stream: di.ReplicaStream) -> tuple[float, int]:
    """This replica's summed loss, and its rows."""
    loss, rows = 0.0, 0
    for batch in stream:
        loss += loss_and_gradient(embeddings, batch)[0]
        rows += len(batch["item"])
    return loss, rows


def main(argv: list[str] | None = None) -> tuple[np.ndarray, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder or URL with Parquet files in train/ and validation/")
    parser.add_argument("--items", type=int, default=200, help="item numbers are below this")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=30.0)
    args = parser.parse_args(argv)

    embeddings = np.random.default_rng(0).normal(scale=0.1, size=(args.items, DIMENSIONS))
    with tempfile.TemporaryDirectory() as scratch, di.Strategy(num_replicas=2) as strategy:
        data = args.data or write_synthetic_clicks(scratch, args.items)
        clicks = di.Dataset.from_parquet(f"{data}/train", COLUMNS).shuffle(8_192, seed=0)
        held_out = di.Dataset.from_parquet(f"{data}/validation", COLUMNS)
        training = strategy.distribute_dataset(clicks.ragged_batch(BATCH_SIZE))
        validation = strategy.distribute_dataset(held_out.ragged_batch(BATCH_SIZE))
        for epoch in range(args.epochs):
            embeddings = strategy.run(train_epoch, args=(embeddings, training, args.learning_rate)).values[0]
            loss, rows = strategy.reduce("sum", strategy.run(validate, args=(embeddings, validation)))
            print(f"Epoch {epoch}: validation loss {loss / rows:.4f} over {rows} rows")
    return embeddings, loss / rows


if __name__ == "__main__":
    main()
