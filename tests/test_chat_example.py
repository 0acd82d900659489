"""examples/chat.py learns from the assistant's tokens only, as one process would."""

import json

import numpy as np
from test_examples import load


def test_only_the_assistants_tokens_have_labels(tmp_path):
    chat, path = load("chat"), tmp_path / "chats.jsonl"
    turns = [("system", "s"), ("user", "u"), ("assistant", "é"), ("user", ""), ("assistant", "b")]
    lines = [{"messages": [{"role": role, "content": text} for role, text in turns * n]} for n in (1, 9)]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))

    (pack,) = chat.packed_chats(str(path), 20)
    pairs = [pair for pair in zip(pack["input_ids"], pack["labels"], strict=True) if pair[1] != chat.IGNORED]
    opening, end = chat.ROLES["assistant"], chat.END_OF_TURN
    assert pairs == [(opening, 0xC3), (0xC3, 0xA9), (0xA9, end), (opening, ord("b")), (ord("b"), end)]


def test_training_matches_one_process(ray_session, tmp_path):
    chat = load("chat")
    files = chat.write_sums(tmp_path / "sums.jsonl", 300)
    expected, batches = np.zeros((chat.VOCABULARY_SIZE,) * 2), chat.packed_chats(files, 128).batch(8)
    for batch in (batch for _ in range(2) for batch in batches):
        loss, gradient = chat.loss_and_gradient(expected, batch)
        expected -= chat.LEARNING_RATE * gradient / chat.labelled_tokens(batch)
    assert loss / chat.labelled_tokens(batch) < np.log(chat.VOCABULARY_SIZE) / 2

    np.testing.assert_allclose(chat.main(["--data", files, "--length", "128"]), expected, atol=1e-9)
