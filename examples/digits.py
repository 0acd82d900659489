"""Softmax regression in NumPy on handwritten digits, with two workers feeding four replicas.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak, from the UCI Machine Learning Repository. Needs the `example` extra.
"""

import argparse

import numpy as np

import distinput as di

Examples = dict[str, np.ndarray]

BATCH_SIZE = 64
LEARNING_RATE = 1.0
TEST_EXAMPLES = 360


def load_digits() -> tuple[Examples, Examples]:
    """The training set and the test set."""
    from sklearn import datasets

    pixels, labels = datasets.load_digits(return_X_y=True)
    features = np.column_stack([pixels / 16, np.ones(len(pixels))])  # The ones carry the bias.
    test, train = np.split(np.random.default_rng(0).permutation(len(labels)), [TEST_EXAMPLES])
    return {"x": features[train], "y": labels[train]}, {"x": features[test], "y": labels[test]}


def training_batches(examples: Examples, epochs: int) -> di.Dataset:
    return di.Dataset.from_tensor_slices(examples).shuffle(seed=0).batch(BATCH_SIZE).repeat(epochs)


def summed_gradient(weights: np.ndarray, batch: Examples) -> np.ndarray:
    """Of the cross-entropy. A sum, not a mean, since replicas may hold different numbers of rows."""
    logits = batch["x"] @ weights
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return batch["x"].T @ (odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[batch["y"]])


def count_correct(weights: np.ndarray, batch: Examples) -> int:
    return int(((batch["x"] @ weights).argmax(axis=1) == batch["y"]).sum())


def train(strategy: di.Strategy, examples: Examples, epochs: int) -> np.ndarray:
    weights = np.zeros((examples["x"].shape[1], 10))
    with strategy.distribute_dataset(training_batches(examples, epochs)) as dist:
        for step in di.progress(dist, "Training"):
            gradients = strategy.run(summed_gradient, args=(weights, step))
            weights = weights - LEARNING_RATE * strategy.reduce("sum", gradients) / step.count
    return weights


def evaluate(strategy: di.Strategy, weights: np.ndarray, examples: Examples) -> tuple[int, int]:
    """How many examples are classified correctly, and how many were seen."""
    correct = total = 0
    with strategy.distribute_dataset(di.Dataset.from_tensor_slices(examples).batch(BATCH_SIZE)) as dist:
        for step in dist:
            correct += strategy.reduce("sum", strategy.run(count_correct, args=(weights, step)))
            total += step.count
    return correct, total


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args(argv)

    train_set, test_set = load_digits()
    with di.Strategy(args.replicas, args.workers) as strategy:
        weights = train(strategy, train_set, args.epochs)
        correct, total = evaluate(strategy, weights, test_set)
    print(f"Test accuracy: {correct}/{total} = {correct / total:.1%}")


if __name__ == "__main__":
    main()
