"""The examples compute what they claim, checked against plain NumPy in one process."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest

pytestmark = pytest.mark.usefixtures("ray_session")


def load(name):
    """Not imported, so that its functions are pickled by value, as a script's are."""
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py")))


@pytest.mark.parametrize("replicas", [1, 3, 4])
def test_digits_match_training_in_one_process(strategies, replicas):
    digits = load("digits")
    train_set, test_set = digits.load_digits()
    expected = np.zeros((65, 10))
    for batch in digits.training_batches(train_set, epochs=2):
        rows = len(batch["y"])
        expected -= digits.LEARNING_RATE * digits.summed_gradient(expected, batch) / rows
    assert rows % 3 and rows % 4
    correct = ((test_set["x"] @ expected).argmax(axis=1) == test_set["y"]).sum()
    assert correct > 300

    strategy = strategies(replicas, 2)
    weights = digits.train(strategy, train_set, epochs=2)
    np.testing.assert_allclose(weights, expected, rtol=0, atol=1e-12)
    assert digits.evaluate(strategy, weights, test_set) == (correct, 360)


def test_images_arrive_once_an_epoch_with_their_labels_and_new_crops(strategies, tmp_path):
    images, strategy = load("images"), strategies(4, 2)
    images.write_tiles(str(tmp_path))
    tiles = sorted(map(str, tmp_path.glob("*/*.jpg")))
    (tmp_path / "flower" / "cut.jpg").write_bytes(Path(tiles[0]).read_bytes()[:700])

    def crops_of(dist):
        rows = [
            row
            for batch in map(strategy.gather, dist)
            for row in zip(batch["path"], batch["label"], batch["image"], strict=True)
        ]
        assert sorted(path for path, _, _ in rows) == tiles
        assert {(Path(path).parent.name, label) for path, label, _ in rows} == {("china", 0), ("flower", 1)}
        return {path: image for path, _, image in rows}

    with strategy.distribute_dataset(images.image_batches(str(tmp_path), size=32, batch_size=32)) as dist:
        first, second = crops_of(dist), crops_of(dist)
    assert sum(not np.array_equal(first[path], second[path]) for path in tiles) > 0.9 * len(tiles)


def test_images_report_the_means_of_one_process(tmp_path, capsys):
    images = load("images")
    images.main(["--epochs", "1"])
    dataset = images.image_batches(images.write_tiles(str(tmp_path)), size=64, batch_size=32)
    pixels = np.concatenate([batch["image"] for batch in dataset])
    means = pixels.mean(axis=(0, 1, 2)).round(2).tolist()
    assert f"{len(pixels)} images, mean RGB {means}" in capsys.readouterr().out


def test_language_mixes_by_weight_and_counts_only_real_tokens(tmp_path, capsys):
    language = load("language")
    files = [tmp_path / "large.txt", tmp_path / "small.txt"]
    files[0].write_text("the the the cat\n\n" * 500)
    files[1].write_text("pass pass\n" * 3)
    options = ["--tokenizer", "words", "--weights", "1", "3", "--documents", "2001", "--length", "31"]
    unknown, the, cat, passes = language.main(["--data", *map(str, files), *options])

    assert unknown == 0 and the == 3 * cat  # Padding is token 0 too.
    assert cat + passes / 2 == 2001
    assert (the + cat) / (the + cat + passes) == pytest.approx(0.25, abs=0.01)
    # An untrained model loses log(4) on every token, so this holds only if the count is right.
    assert f"loss {np.log(4):.3f} ->" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["words", "openai-community/gpt2"])
def test_language_sees_every_token_of_the_default_corpora(name, tmp_path, capsys):
    language = load("language")
    corpora = language.read_corpora(language.default_corpora(str(tmp_path)))
    try:
        tokenizer = language.load_tokenizer(name, corpora)
    except Exception as error:  # The hub's client has many ways to say that there is no network.
        if name == "words":
            raise
        pytest.skip(f"cannot download {name}: {error}")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    seen = language.main(["--tokenizer", str(tmp_path / "tokenizer.json"), "--documents", "2000"])

    tokens = np.concatenate(list(language.mix(corpora, language.compiled(tokenizer), [0.7, 0.3], 2000)))
    np.testing.assert_array_equal(seen, np.bincount(tokens, minlength=len(seen)))
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", capsys.readouterr().out).groups())
    assert last < first - 2


def test_recommender_learns_and_validates_on_every_row_once(tmp_path):
    recommender = load("recommender")
    data = recommender.write_synthetic_clicks(str(tmp_path), items=200)
    embeddings, loss = recommender.main(["--data", data, "--epochs", "3"])

    rows = pq.read_table(tmp_path / "validation").to_pylist()
    logits = np.array([embeddings[row["history"]].mean(axis=0) @ embeddings[row["item"]] for row in rows])
    signs = np.array([1 if row["clicked"] else -1 for row in rows])
    assert loss == pytest.approx(np.log1p(np.exp(-signs * logits)).mean(), rel=1e-12)
    assert loss < 0.5  # Guessing the click rate would lose 0.61.


def test_jax_compiles_once_and_its_masked_loss_is_exact(caplog):
    example = load("jax_fixed_shapes")
    with jax.log_compiles():
        losses = example.main(["--epochs", "2"])
    assert sum(bool(re.match(r"Compiling \S*train_step", line)) for line in caplog.messages) == 1

    dataset, weights, expected = example.training_batches(), np.zeros(10), []
    for _ in range(2):
        errors = []
        for features, targets in dataset:
            errors.append(features @ weights - targets)
            weights -= example.LEARNING_RATE * 2 * errors[-1] @ features / len(targets)
        assert len(errors[-1]) < example.BATCH_SIZE
        expected.append(np.mean(np.concatenate(errors) ** 2))
    assert losses == pytest.approx(expected, rel=1e-5)
