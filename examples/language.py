"""Tokenize two corpora, mix them by shares of the tokens, pack them, and fit a unigram model.

Each line is a document. The default corpora come with Python: the prose of its language reference, and the
code of asyncio. The default tokenizer, GPT-2's, is downloaded from the Hugging Face hub; `--tokenizer words`
needs no network. Needs the `examples` extra.
"""

import argparse
import re
import sysconfig
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

import distinput as di

Packs = dict[str, np.ndarray]


def default_corpora(scratch: str) -> list[str]:
    from pydoc_data.topics import topics

    path = Path(scratch, "reference.txt")
    path.write_text("\n".join(topics.values()), encoding="utf-8")
    return [str(path), f"{sysconfig.get_path('stdlib')}/asyncio/*.py"]


def read_corpora(corpora: list[str]) -> list[di.Dataset]:
    return [di.Dataset.from_text(files).filter(lambda line: line.strip() != "") for files in corpora]


def load_tokenizer(name: str, corpora: list[di.Dataset]) -> Tokenizer:
    if name != "words":
        return Tokenizer.from_file(name) if Path(name).is_file() else Tokenizer.from_pretrained(name)
    lines = (line for corpus in corpora for line in corpus)
    counts = Counter(word for line in lines for word in re.findall(r"\w+|[^\w\s]+", line))
    words = ["[UNK]", *(word for word, _ in counts.most_common(8191))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def compiled(tokenizer: Tokenizer) -> Any:
    """tokenizers 1.0 encodes only once compiled. transformers installs an older one, without that step."""
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def mix(corpora: list[di.Dataset], tokenizer: Any, weights: list[float], documents: int) -> di.Dataset:
    def tokenize(text: str) -> np.ndarray:
        return np.array(tokenizer.encode(text).ids, np.int32)

    # Repeated, or the weights would hold only until the first corpus ran out.
    endless = [corpus.shuffle(10_000, seed=0).repeat().map(tokenize) for corpus in corpora]
    named = dict(zip(("prose", "code"), endless, strict=True))
    return di.Dataset.sample_from_datasets(named, weights, seed=0, size=len).take(documents)


def real_tokens(batch: Packs) -> np.ndarray:
    return batch["values"][batch["segment_ids"] > 0]  # Segment 0 is padding.


def train(stream: di.ReplicaStream, vocabulary_size: int) -> tuple[np.ndarray, list[float]]:
    """Runs on every replica. Returns how often each token came, and each step's loss for a token."""
    all_reduce = di.get_replica_context().all_reduce
    seen, losses = np.zeros(vocabulary_size, np.int64), []
    for step in stream.steps():
        tokens = real_tokens(step.value)
        loss = -np.log((seen[tokens] + 1) / (seen.sum() + vocabulary_size)).sum()
        loss, counts = all_reduce("sum", (loss, np.bincount(tokens, minlength=vocabulary_size)))
        seen += counts
        losses.append(loss / step.count)  # The count is of real tokens, on all replicas.
    return seen, losses


def main(argv: list[str] | None = None) -> np.ndarray:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs=2, metavar="FILES", help="prose and code: files, folders or globs")
    parser.add_argument("--weights", nargs=2, type=float, default=[0.7, 0.3], help="shares of the tokens")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help='a name, a file, or "words"')
    parser.add_argument("--documents", type=int, default=20_000)
    parser.add_argument("--length", type=int, default=256, help="tokens in a pack")
    args = parser.parse_args(argv)

    with tempfile.TemporaryDirectory() as scratch, di.Strategy(num_replicas=2) as strategy:
        corpora = read_corpora(args.data or default_corpora(scratch))
        tokenizer = compiled(load_tokenizer(args.tokenizer, corpora))
        dataset = mix(corpora, tokenizer, args.weights, args.documents).pack(args.length).batch(16)
        dist = strategy.distribute_dataset(dataset, count=lambda batch: len(real_tokens(batch)))
        seen, losses = strategy.run(train, args=(dist, tokenizer.get_vocab_size())).values[0]
    print(f"{seen.sum()} tokens in {len(losses)} steps; loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    return seen


if __name__ == "__main__":
    main()
