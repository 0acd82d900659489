"""A function that changes an object in place changes no source and no cache."""

import io
import random
import threading
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distinput as di
from distinput.pipeline.core.copies import copy_value

Image = pytest.importorskip("PIL.Image")
D = di.Dataset


class Box:
    def __init__(self, inside, **others):
        vars(self).update(inside=inside, **others)


@dataclass(slots=True)
class Slotted:
    inside: object
    beside: object = None


def png():
    Image.new("L", (2, 2)).save(stream := io.BytesIO(), "PNG")
    return stream


def bump(value):
    """Adds 1 to the number at the heart of `value`, and returns it."""
    if hasattr(value, "inside"):
        return bump(value.inside)
    if isinstance(value, Image.Image):
        value.putpixel((0, 0), value.getpixel((0, 0)) + 1)
        return value.getpixel((0, 0))
    if isinstance(value, io.BytesIO):
        return value.read(1)[0] + 1
    if not isinstance(value[0], int | np.integer):
        return bump(value[0])
    value[0] += 1
    return int(value[0])


OBJECTS = {
    "image": lambda: Image.new("L", (2, 2)),
    "opened image": lambda: Image.open(png()),
    "object": lambda: Box([0]),
    "nested objects": lambda: Box([Box(Slotted(Box(np.zeros(1, int))))]),
    "beside a lock": lambda: Box(Box([0]), lock=threading.Lock()),
    "slots beside a lock": lambda: Slotted([0], threading.Lock()),
    "deque": lambda: deque([0]),
    "stream": lambda: io.BytesIO(b"\0\1\2"),
}
KEEPERS = {
    "list": lambda make: D.from_sequence([make(), make()]),
    "cache": lambda make: D.range(2).map(lambda _: make()).cache(),
    "cached generator": lambda make: D.from_generator(lambda: [make(), make()]).cache(),
}


@pytest.mark.parametrize("keeper", KEEPERS)
@pytest.mark.parametrize("name", OBJECTS)
def test_a_change_to_an_object_reaches_no_later_pass(name, keeper):
    kept = KEEPERS[keeper](lambda: {"x": OBJECTS[name]()}).repeat(2)
    assert list(kept.map(lambda each: bump(each["x"]))) == [1] * 4
    assert [bump(each["x"]) for each in kept] == [1] * 4
    assert list(kept.batch(2, collate_fn=lambda two: bump(two[0]["x"]))) == [1] * 2


@pytest.mark.parametrize("make", [lambda: Box([0]), lambda: [{0: 0}]])
def test_other_sources_and_batches_of_objects_are_safe_too(make):
    kept = [make(), make()]
    sources = D.from_sequence(deque(kept)), D.from_tensor_slices(kept), D.from_generator(lambda: kept)
    for source in *sources, D.from_sequence(kept).cache():
        assert list(source.repeat(2).map(bump)) == [1] * 4
        assert list(source.repeat(2).batch(2).map(bump)) == [1] * 2
        assert (
            list(source.repeat(2).batch(2).map(lambda rows: np.full(2, bump(rows)), vectorized=True))[1][0]
            == 1
        )


def test_a_generator_may_refill_one_object():
    def refilled():
        box = Box(None)
        for box.inside in range(50):
            yield box

    assert list(D.from_generator(refilled).map(lambda box: box.inside)) == list(range(50))


def test_an_image_that_a_source_has_only_opened_is_decoded_by_the_function():
    class Opens:
        def __len__(self):
            return 3

        def __getitem__(self, row):
            return Image.open(png()), row

    for source in D.from_sequence(Opens()), D.from_generator(lambda: [Opens()[row] for row in range(3)]):
        assert list(source.map(lambda image, _: len(image.tile))) == [1] * 3


def test_what_examples_only_refer_to_is_not_copied():
    class Tokenizer:
        def __call__(self, text):
            return text.split()

    shared = {
        "tokenizer": Tokenizer(),
        "vocabulary": dict.fromkeys(range(20_000)),
        "corpus": Box([Box(None)] * 20_000),
        "features": Box(np.broadcast_to(0, 1 << 30)),
        "dataset": D.range(3).cache(),
        "generator": random.Random(),
        "file": iter("lines"),
    }
    copied = copy_value(example := Box([0], **shared))
    assert all(getattr(copied, name) is value for name, value in shared.items())
    assert (bump(copied), example.inside) == (1, [0])


def test_objects_may_refer_to_each_other():
    (parent := Box([])).inside.append(Box(parent))
    copied = copy_value(parent)
    assert copied is not parent and copied.inside[0].inside is copied


@given(st.lists(st.sampled_from([Box, Slotted, lambda x: [x], lambda x: (x,), lambda x: {0: x}]), max_size=8))
def test_a_copy_is_its_own_at_any_depth(wrappers):
    value = np.zeros(1, int)
    for wrap in wrappers:
        value = wrap(value)
    copied = copy_value(value)
    assert type(copied) is type(value) and (bump(copied), bump(copied), bump(value)) == (1, 2, 1)
