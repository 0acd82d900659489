"""The benchmarks compare like with like, and leave the prose around their tables alone."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks import comparison, sweep
from benchmarks.cases import CASES
from benchmarks.digest import MODULUS, digest
from benchmarks.report import write_section


@pytest.mark.parametrize("name", CASES)
def test_a_pipeline_agrees_with_its_hand_written_loop(name: str, tmp_path: Path) -> None:
    case, inputs = CASES[name], sweep.inputs_for(name, "large", tmp_path, scale=0.02)
    expected = sweep.digest_by_hand(case, inputs)
    assert expected
    assert sum(map(case.digest, case.pipeline(inputs))) % MODULUS == expected


def test_the_digest_ignores_order_and_batching_only() -> None:
    def total(*batches: list[int], dtype: str = "i8") -> int:
        return sum(digest({"x": np.array(batch, dtype)}) for batch in batches) % MODULUS

    assert total([1, 4]) == total([4], [], [1])
    assert len({total([1, 4]), total([2, 3]), total([1, 4, 0]), total([1, 4], dtype="i4")}) == 4


def test_the_target_is_set_by_the_best_distributed_peer() -> None:
    peers = {"torch": 10.0, "grain": 20.0, "ray.data": comparison.MISSING, "tf.data": 500.0}
    page = comparison.render({"arrays": {comparison.DRIVER: 80.0, comparison.STREAMS: 40.0, **peers}})
    assert "| arrays | `grain` | 3x | 4x, met | 2x, **missed** | 0.5x, **missed** |" in page
    assert "| `ray.data` | missing |" in page


def test_rewriting_a_section_keeps_the_prose_around_it(tmp_path: Path) -> None:
    page = tmp_path / "performance.md"
    page.write_text("Before.\n")
    write_section(page, "peers", "old table")
    page.write_text(page.read_text() + "\nBetween.\n")
    write_section(page, "sweep", "other table")
    original = page.read_text()
    assert original.index("Before.") < original.index("old table") < original.index("Between.")
    write_section(page, "peers", r"new \1 table")
    assert page.read_text() == original.replace("old table", r"new \1 table")


def test_a_page_with_one_marker_of_a_pair_is_left_alone(tmp_path: Path) -> None:
    page, content = tmp_path / "performance.md", "<!-- generated: peers -->\nProse.\n"
    page.write_text(content)
    with pytest.raises(ValueError, match="or neither"):
        write_section(page, "peers", "table")
    assert page.read_text() == content
