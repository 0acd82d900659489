"""The benchmarks compare like with like, and their slow store serves what it holds."""

import os
from pathlib import Path

import numpy as np
import pytest
import s3fs

from benchmarks import sweep
from benchmarks.__main__ import main
from benchmarks.cases import CASES
from benchmarks.digest import MODULUS, digest
from benchmarks.inputs import Inputs
from benchmarks.slow_store import endpoint, slow_store


@pytest.mark.parametrize("name", CASES)
def test_a_pipeline_agrees_with_its_hand_written_loop(name: str, tmp_path: Path) -> None:
    case, inputs = CASES[name], Inputs(tmp_path, max(4, CASES[name].rows // 50))
    expected = sweep.digest_by_hand(case, inputs)
    assert expected
    assert sum(map(case.digest, case.pipeline(inputs))) % MODULUS == expected


def test_the_digest_ignores_order_and_batching_only() -> None:
    def total(*batches: list[int], dtype: str = "i8") -> int:
        return sum(digest({"x": np.array(batch, dtype)}) for batch in batches) % MODULUS

    assert total([1, 4]) == total([4], [], [1])
    assert len({total([1, 4]), total([2, 3]), total([1, 4, 0]), total([1, 4], dtype="i4")}) == 4


def test_the_slow_store_lists_in_pages_and_serves_ranges(tmp_path: Path) -> None:
    (tmp_path / "many").mkdir()
    for index in range(1001):
        (tmp_path / "many" / f"{index:04}").touch()
    (tmp_path / "large").write_bytes(content := os.urandom(3_000_000))
    with slow_store(tmp_path):
        store = s3fs.S3FileSystem(endpoint_url=endpoint(), anon=True, skip_instance_cache=True)
        assert store.ls("data") == ["data/large", "data/many"]
        assert store.find("data/many") == [f"data/many/{index:04}" for index in range(1001)]
        assert store.cat_file("data/large") == content
        assert store.cat_file("data/large", start=5, end=2_000_000) == content[5:2_000_000]
        assert not store.exists("data/absent")


def test_the_command_prints_a_table(ray_session, tmp_path: Path, capsys, caplog) -> None:
    caplog.set_level("WARNING", "distinput")  # Puts back the level that the sweep changes.
    assert main(["--rows", "range", "--scale", "0.01", "--data", str(tmp_path)]) == 0
    name, rows, _, *speeds = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert (name, rows, len(speeds)) == ("range", "2,621", 3)
    assert all(float(speed.removesuffix("x")) > 0 for speed in speeds)
