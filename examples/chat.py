"""Fine-tune on chat JSON Lines, with packing, and a loss on the assistant's tokens only.

Each line is `{"messages": [{"role": ..., "content": ...}, ...]}`. To need no download, the tokens are
bytes, the model is a table of bigram logits, and the default conversations are made-up sums.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import distinput as di

Packs = dict[str, np.ndarray]

ROLES = {"system": 256, "user": 257, "assistant": 258}  # the token that opens a turn
END_OF_TURN = 259
VOCABULARY_SIZE = 260
IGNORED = -100  # the label of a token that has no loss
LEARNING_RATE = 50.0


def write_sums(path: Path, count: int) -> str:
    with path.open("w", encoding="utf-8") as file:
        for first, second in np.random.default_rng(0).integers(1000, size=(count, 2)).tolist():
            question = {"role": "user", "content": f"What is {first} + {second}?"}
            answer = {"role": "assistant", "content": f"It is {first + second}."}
            print(json.dumps({"messages": [question, answer]}), file=file)
    return str(path)


def tokenize(chat: dict[str, Any]) -> dict[str, list[int]]:
    tokens, labels = [], []
    for message in chat["messages"]:
        turn = [*message["content"].encode(), END_OF_TURN]
        tokens += [ROLES[message["role"]], *turn]
        labels += [IGNORED, *(turn if message["role"] == "assistant" else [IGNORED] * len(turn))]
    # Shifted before packing, so that no token is asked to predict the next conversation.
    return {"input_ids": tokens[:-1], "labels": labels[1:]}


def packed_chats(files: str, length: int) -> di.Dataset:
    chats = di.Dataset.from_jsonl(files, columns=["messages"]).shuffle(10_000, seed=0).map(tokenize)
    fitting = chats.filter(lambda chat: len(chat["labels"]) <= length)
    return fitting.pack(length, split=False, padding_values={"labels": IGNORED})


def labelled_tokens(batch: Packs) -> int:
    return int((batch["labels"] != IGNORED).sum())


def loss_and_gradient(logits: np.ndarray, batch: Packs) -> tuple[float, np.ndarray]:
    """Sums, not means. A model with attention would also use `segment_ids` and `positions`."""
    has_loss = batch["labels"] != IGNORED
    pairs = np.zeros_like(logits)
    np.add.at(pairs, (batch["input_ids"][has_loss], batch["labels"][has_loss]), 1)
    log_odds = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return -(pairs * log_odds).sum(), pairs.sum(axis=1, keepdims=True) * np.exp(log_odds) - pairs


def train(stream: di.ReplicaStream, epochs: int) -> tuple[np.ndarray, list[float]]:
    """Runs on every replica. Returns the model, and each step's loss for a labelled token."""
    all_reduce = di.get_replica_context().all_reduce
    logits, losses = np.zeros((VOCABULARY_SIZE, VOCABULARY_SIZE)), []
    for _ in range(epochs):
        for step in stream.steps():
            loss, gradient = all_reduce("sum", loss_and_gradient(logits, step.value))
            if step.count:  # of labelled tokens, on all replicas
                logits -= LEARNING_RATE * gradient / step.count
                losses.append(loss / step.count)
    return logits, losses


def main(argv: list[str] | None = None) -> np.ndarray:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FILES", help="a file, folder or glob of JSON Lines")
    parser.add_argument("--length", type=int, default=512, help="tokens in a pack; longer chats are left out")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args(argv)

    with tempfile.TemporaryDirectory() as scratch, di.Strategy(num_replicas=2) as strategy:
        files = args.data or write_sums(Path(scratch, "sums.jsonl"), 5000)
        dist = strategy.distribute_dataset(packed_chats(files, args.length).batch(8), count=labelled_tokens)
        logits, losses = strategy.run(train, args=(dist, args.epochs)).values[0]
    print(f"{len(losses)} steps; loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    return logits


if __name__ == "__main__":
    main()
