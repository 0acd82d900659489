"""Linear regression in JAX, compiled once: the short last batch is padded, and a mask keeps the loss exact.

The data is scikit-learn's copy of the 442 diabetes patients in "Least Angle Regression" (2004), by Efron,
Hastie, Johnstone and Tibshirani. Needs the `jax` and `example` extras.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_diabetes

import distinput as di

BATCH_SIZE = 64
LEARNING_RATE = 0.05


def training_batches() -> di.Dataset:
    columns = [
        (column - column.mean(axis=0)) / column.std(axis=0) for column in load_diabetes(return_X_y=True)
    ]
    features, targets = (column.astype(np.float32) for column in columns)
    return di.Dataset.from_tensor_slices((features, targets)).shuffle(seed=0).batch(BATCH_SIZE)


def masked_loss(weights: jax.Array, step: di.ReplicaStep) -> jax.Array:
    features, targets = step.value
    return jnp.where(step.mask, (features @ weights - targets) ** 2, 0).sum() / step.count


@jax.jit
def train_step(weights: jax.Array, step: di.ReplicaStep) -> tuple[jax.Array, jax.Array]:
    loss, gradient = jax.value_and_grad(masked_loss)(weights, step)
    return weights - LEARNING_RATE * gradient, loss


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args(argv)

    weights, losses = jnp.zeros(10), []
    with di.Strategy(num_replicas=1, num_workers=2) as strategy:
        dist = strategy.distribute_dataset(training_batches(), remainder="pad")
        steps = di.to_jax(dist.replica(0).steps())
        for epoch in range(args.epochs):
            total = rows = 0
            for step in steps:
                weights, loss = train_step(weights, step)
                total, rows = total + loss * step.count, rows + step.count
            losses.append(float(total / rows))
            print(f"Epoch {epoch}: mean squared error {losses[-1]:.4f} over {rows} rows")
    return losses


if __name__ == "__main__":
    main()
