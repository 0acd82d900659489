"""What passes between workers: rows of every type, failures, and as few bytes as will do."""

import dataclasses
import gzip
import pickle
import weakref
from collections import OrderedDict, namedtuple

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from simulation import Simulation

import distinput as di
from distinput.formats.parquet import ParquetFormat
from distinput.pipeline.core import bundles
from distinput.pipeline.core.blocks import Rows
from distinput.pipeline.core.origins import nowhere
from distinput.sharding import exchange
from distinput.sharding.board import Board, Sync
from distinput.sharding.encoding import encode
from distinput.sharding.exchanged import Stored

D = di.Dataset
Pair = namedtuple("Pair", "left right")

_leaves = [
    st.text(st.characters(), max_size=5),
    st.binary(max_size=90),
    st.integers(),
    st.floats(),
    st.booleans(),
    st.none(),
    st.integers(0, 9).map(np.uint8),
    st.lists(st.integers(0, 9), max_size=3),
    *(arrays.arrays(dtype, st.tuples(st.integers(0, 30), st.just(2))) for dtype in ("f4", ">i2", "M8[s]")),
]
_kinds = st.recursive(
    st.sampled_from(_leaves),
    lambda kinds: st.one_of(
        st.builds(st.tuples, kinds, kinds),
        st.builds(st.one_of, kinds, kinds),
        st.builds(lambda a, b: st.fixed_dictionaries({"a": a}, optional={"b": b}), kinds, kinds),
        st.builds(lambda a: st.builds(Pair, a, a), kinds),
        st.builds(lambda a: st.builds(OrderedDict, x=a), kinds),
    ),
    max_leaves=4,
)


@given(_kinds.flatmap(lambda kind: st.lists(kind, min_size=1, max_size=6)), st.data())
def test_any_rows_come_back_as_they_were(rows, data):
    index = np.array(data.draw(st.lists(st.integers(0, len(rows) - 1), min_size=1, max_size=8)))
    part = pickle.loads(cloudpickle.dumps(encode(Rows(rows, nowhere(len(rows))))))
    expected = repr([pickle.loads(pickle.dumps(rows[row], 5)) for row in index])
    assert repr(part.decode(index, nowhere(len(index))).values()) == expected
    assert repr(part.take(index).decode(range(len(index)), nowhere(len(index))).values()) == expected


@given(st.lists(st.tuples(st.text("a\0\né😀\ud800"), st.sampled_from([1, 300])), min_size=1), st.data())
def test_texts_of_any_length_come_back_as_they_were(pieces, data):
    texts = [text * times for text, times in pieces]
    index = np.array(data.draw(st.lists(st.integers(0, len(texts) - 1), min_size=1)))
    part, origins = encode(Rows(texts, nowhere(len(texts)))), nowhere(len(index))
    assert part.decode(index, origins).values() == [texts[row] for row in index]
    assert part.take(index).decode(range(len(index)), origins).values() == [texts[row] for row in index]


def test_a_function_gets_the_types_that_the_one_before_returned():
    import torch

    @dataclasses.dataclass
    class Local:
        number: int

    def make(x):
        return [int(x)], torch.full((2,), int(x), dtype=torch.bfloat16), Local(int(x))

    def check(ids, tensor, local):
        assert type(ids) is list and tensor.dtype is torch.bfloat16 and type(local).__name__ == "Local"
        return ids[0] + int(tensor[0]) + local.number

    dataset = D.range(20).map(make).filter(lambda *_: True).map(check).batch(4)
    assert np.concatenate(Simulation(dataset, 2, 3).values()).tolist() == list(range(0, 60, 3))


def test_a_value_that_cannot_be_pickled_is_an_error_in_its_place():
    dataset = (
        D.range(20).map(lambda x: (x for _ in ()) if x == 9 else x).filter(lambda _: True).ignore_errors()
    )
    steps = Simulation(dataset.map(lambda _: 0).batch(4), 2, 2).steps()
    assert sum(next(steps).rows) == sum(next(steps).rows) == 4
    with pytest.raises(di.DataError, match=r"(?s)row 9.*between workers.*generator"):
        next(steps)


def test_max_errors_counts_for_the_whole_epoch():
    dataset = D.range(100).map(lambda x: 1 // int(x % 10)).ignore_errors(9).batch(5)
    with pytest.raises(di.DataError, match=r"row 90.*max_errors=9"):
        Simulation(dataset, 4, 4).values()


@pytest.mark.parametrize("workers", [2, 6])
def test_a_row_is_fetched_once_at_most(workers):
    dataset = D.from_generator(lambda: (bytes(2000) for _ in range(600))).shuffle(100).batch(24)
    simulation = Simulation(dataset, workers, workers, machine=1)
    simulation.values()
    assert simulation.counts["fetched bytes"] < 1.1 * 600 * 2000 * (workers - 1) / workers


def test_a_call_that_is_made_again_posts_and_releases_once():
    board = Board(2)
    for _ in range(2):
        board.post(Sync(0, (1, 0), 1, b"facts", [(1, (0, 0))], 0, 0))
    board.post(other := Sync(1, (1, 0), 1, None, [], 0, 0))
    assert board.reply(other)[:3] == ([b"facts"], 1, [])


def row_groups(folder, count, rows=1024):
    """Each is too large to share a task with another."""
    table = pa.table({"x": np.arange(count * rows), "wide": [b"w" * 1100] * (count * rows)})
    pq.write_table(table, folder / "table.parquet", row_group_size=rows, use_dictionary=False)
    return folder / "table.parquet"


@pytest.mark.parametrize(
    "after",
    [
        lambda rows: rows,
        lambda rows: rows.map(lambda row: row["x"]),
        lambda rows: rows.repeat(2).take(10**6),
        lambda rows: rows.concatenate(rows),
    ],
)
def test_a_shuffle_lets_go_of_its_row_groups_before_it_reads_the_next(tmp_path, monkeypatch, after):
    alive, counts, made = weakref.WeakSet(), [], Stored.__init__

    def track(self, *arguments):
        made(self, *arguments)
        alive.add(self)
        counts.append(len(alive))

    monkeypatch.setattr(Stored, "__init__", track)
    rows = D.from_parquet(row_groups(tmp_path, 24), interleave=8).shuffle(2048, seed=0)
    for step in Simulation(after(rows).batch(256), 2, 2, budget=1).steps():
        assert sum(step.rows) == 256
    assert max(counts) == 2 * 8  # Each worker has its own view of every part.


def test_a_worker_keeps_no_row_group_beside_the_copy_that_it_shares(tmp_path, monkeypatch):
    alive, counts, convert = weakref.WeakValueDictionary(), [], ParquetFormat._convert

    def track(*arguments):
        data = convert(*arguments)
        alive[len(counts)] = data["x"]
        counts.append(len(alive))
        return data

    monkeypatch.setattr(ParquetFormat, "_convert", track)
    rows = D.from_parquet(row_groups(tmp_path, 16), interleave=8).shuffle(2048, seed=0).batch(256)
    delivered = np.concatenate([value["x"] for value in Simulation(rows, 2, 2).values()])
    assert sorted(delivered) == list(range(16 * 1024))
    assert len(counts) == 16 and max(counts) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda n: np.full(3, n, np.int16),
        lambda n: {"image": np.full((2, 2), n, np.uint8), "label": np.int32(n)},
        lambda n: np.array(n),
        lambda n: np.array(["x" * (1 + n)]),
        lambda n: np.arange(n // 20),
        lambda n: (int(n), [n]),
    ],
)
def test_a_cache_gives_back_the_types_that_it_was_given(make):
    rows = D.range(60).map(make)
    expected = [repr(make(n)) for n in np.arange(60)]
    described = rows.cache().map(lambda *value: repr(value if len(value) > 1 else value[0])).batch(6)
    simulation = Simulation(described, 2, 2)
    for _ in range(2):
        assert np.concatenate(list(described)).tolist() == expected
        assert np.concatenate(simulation.values()).tolist() == expected


@given(st.lists(st.lists(st.sampled_from("aaaaalfx"), max_size=3), min_size=2, max_size=70), st.data())
@settings(max_examples=25)
def test_short_files_give_the_same_stream_and_resume_on_workers(tmp_path_factory, files, data):
    lines = {"a": '{"v": [1]}', "l": '{"v": [1, 2]}', "f": '{"v": [0.5], "w": null}', "x": "{"}
    folder = tmp_path_factory.mktemp("short")
    for number, kinds in enumerate([["a"], *files]):
        (folder / f"{number:03}.jsonl").write_text("".join(f"{lines[kind]}\n" for kind in kinds))
    rows = D.from_jsonl(folder).ignore_errors(1000)
    dataset = (rows.shuffle(5, seed=0) if data.draw(st.booleans()) else rows).map(repr).batch(3)
    expected = [batch.tolist() for batch in dataset]
    steps = list((simulation := Simulation(dataset, 2, 2)).steps())
    assert [[row for rows in step.values if rows is not None for row in rows] for step in steps] == expected
    at = data.draw(st.integers(0, len(steps) - 1))
    assert [row for rows in simulation.values(steps[at].state) for row in rows] == [
        row for batch in expected[at + 1 :] for row in batch
    ]


@pytest.mark.parametrize(
    "length, seconds, least, most",
    [(5, 60, 1, 4), (400_000, 60, 30, 40), (5, 0, 100, 100)],
    ids=["short", "expanding", "slow"],
)
def test_only_short_and_quick_files_share_parts(tmp_path, monkeypatch, length, seconds, least, most):
    for number in range(100):
        (tmp_path / f"{number}.txt.gz").write_bytes(gzip.compress(b"a" * length + b"\n"))
    written = []
    monkeypatch.setattr(bundles, "_BUNDLE_SECONDS", seconds)
    monkeypatch.setattr(exchange, "encode", lambda block: written.append(len(block)) or encode(block))
    assert sum(map(len, Simulation(D.from_text(tmp_path).map(len).batch(10), 2, 2).values())) == 100
    assert sum(written) == 100 and least <= len(written) <= most
