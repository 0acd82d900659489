"""Batches of JSON values whose keys and types change after the lines that were sampled."""

import json
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import Simulation

import distinput as di
from distinput import nest
from distinput.formats import jsonl
from distinput.pipeline.ops import file_reader

D = di.Dataset


def read(folder, rows):
    """Only the first line is sampled."""
    path = Path(folder, "rows.jsonl")
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    with mock.patch.object(jsonl, "SAMPLE_BYTES", len(json.dumps(rows[0])) + 1):
        return D.from_jsonl(path)


def shown(*parts):
    """The parts of one batch, joined. They must agree in keys and dtypes."""

    def joined(leaves):
        (dtype,) = {str(leaf.dtype) for leaf in leaves}
        return f"{dtype} " + json.dumps(
            [row for leaf in leaves for row in leaf], default=lambda x: x.tolist()
        )

    return nest.map_across(joined, parts)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([1, 0.5], "float64 [1.0, 0.5]"),
        ([1, "?"], 'object [1, "?"]'),
        ([1, True], "object [1, true]"),
        ([True, None], "object [true, null]"),
        ([2**53 + 1, None], f"object [{2**53 + 1}, null]"),
        ([2**53 + 1, 0.5], f"object [{2**53 + 1}, 0.5]"),
        ([1, 2**63], f"object [1, {2**63}]"),
        ([[1], None], "object [[1], null]"),
        ([[1], ["a"]], 'object [[1], ["a"]]'),
        ([["a"], ["b", "c"]], 'object [["a"], ["b", "c"]]'),
        ([[{"role": "user"}], []], 'object [[{"role": "user"}], []]'),
        ([{"a": 1}, "text"], 'object [{"a": 1}, "text"]'),
        ([{"a": 1}, {"a": 2}], {"a": "int64 [1, 2]"}),
        ([{"a": 1}, {"b": "x"}, None], {"a": "float64 [1.0, NaN, NaN]", "b": 'object [null, "x", null]'}),
    ],
    ids=str,
)
def test_a_batch_holds_values_of_any_types(tmp_path, cells, expected):
    (batch,) = read(tmp_path, [{"x": cell} for cell in cells]).batch(3)
    assert shown(batch) == {"x": expected}


def test_a_late_key_is_in_the_batches_that_have_it(tmp_path):
    rows = read(tmp_path, [{"n": 0}, {"n": 1}, {"n": 2}, {"n": 3, "note": "a", "ids": [7]}])
    early = {"n": "int64 [0, 1]"}
    late = {"n": "int64 [2, 3]", "note": 'object [null, "a"]', "ids": "object [null, [7]]"}
    assert list(map(shown, rows.batch(2))) == [early, late]
    assert list(map(shown, rows.map(lambda row: (dict(row),)).batch(2))) == [(early,), (late,)]
    assert list(map(shown, rows.padded_batch(2))) == [early, late | {"ids": "int64 [[0], [7]]"}]
    assert list(map(shown, rows.ragged_batch(2))) == [early, late | {"ids": "int64 [[], [7]]"}]


def test_lists_of_numbers_still_need_padding(tmp_path):
    rows = read(tmp_path, [{"ids": [1]}, {"ids": [2, 3], "late": 1}])
    with pytest.raises(di.DataError, match="padded_batch"):
        list(rows.batch(2))
    with pytest.raises(di.DataError, match="larger than the padded shape"):
        list(rows.padded_batch(2, {"ids": 1}))


VALUES = st.sampled_from(
    [
        None,
        True,
        1,
        0.5,
        2**63,
        "a",
        [1],
        [0.5],
        ["a"],
        ["a", "b"],
        [[0, "a"]],
        [{}],
        {},
        {"a": 1},
        {"b": {"c": "a"}},
    ]
)
PIPELINES = [
    lambda rows: rows.batch(4),
    lambda rows: rows.shuffle(5, seed=0, reshuffle_each_iteration=False).batch(3).map(lambda batch: batch),
    lambda rows: rows.map(dict).filter(lambda row: row["n"] != 1).ragged_batch(4),
    lambda rows: rows.batch_by_size(lambda _: 1, 4),
    lambda rows: D.range(2).flat_map(lambda _: rows).batch(4),
]


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    st.lists(st.dictionaries(st.sampled_from("xy"), VALUES), min_size=2, max_size=9),
    st.sampled_from(PIPELINES),
    st.integers(1, 100),
    st.sampled_from([(2, 2), (3, 1), (4, 2)]),
)
def test_batches_are_the_same_on_any_topology_and_block_size(rows, pipeline, block_bytes, topology):
    with tempfile.TemporaryDirectory() as folder:
        dataset = pipeline(read(folder, [{"n": n, **row} for n, row in enumerate(rows)]))
        expected = list(map(shown, dataset))
        with mock.patch.object(file_reader, "share_of", lambda *_: block_bytes):
            assert list(map(shown, dataset)) == expected
            steps = Simulation(dataset, *topology).steps()
            assert [shown(*(part for part in step.values if part is not None)) for step in steps] == expected


def test_objects_that_are_alike_are_fetched_once(tmp_path):
    rows = read(tmp_path, [{"text": f"{n:2000}", "meta": {"n": n}} for n in range(120)])
    simulation = Simulation(rows.batch(24), 4, 4, machine=1)
    assert len(simulation.values()) == 20
    assert simulation.counts["fetched bytes"] < 120 * 2000


def test_a_late_key_reaches_every_replica(strategies, tmp_path):
    late = [{"n": 7, "note": "a"}, {"n": "?", "meta": {"a": 1}}, {"n": 9}]
    rows = read(tmp_path, [{"n": n} for n in range(7)] + late)
    with strategies(2, 2).distribute_dataset(rows.batch(4)) as steps:
        assert [shown(*step.values) for step in steps] == list(map(shown, rows.batch(4)))
