import pytest
from support import Tally, settled

import distinput as di

Dataset = di.Dataset


@pytest.fixture(scope="module")
def iterator(ray_session):
    with di.MultiDeviceIterator(Dataset.range(0), ["/cpu:1", "/cpu:2", "/cpu:1"], 2, 1) as iterator:
        yield iterator


def test_restarts_never_yield_a_stale_element(iterator):
    before = iterator.incarnation_id
    for restart in range(100):
        iterator.initialize(Dataset.range(1000 * restart, 1000 * restart + 900))
        for turn in range(restart % 3):
            assert iterator.get_next() == [1000 * restart + 3 * turn + device for device in range(3)]
    assert iterator.incarnation_id == before + 100


def test_a_restart_reads_changed_data_afresh(iterator, tmp_path):
    path = tmp_path / "value"
    path.write_text("0")
    iterator.initialize(Dataset.from_generator(lambda: [int(path.read_text())] * 3))
    for value in range(1, 6):
        assert iterator.get_next() == [value - 1] * 3
        path.write_text(str(value))
        iterator.initialize()


def test_a_partial_round_stays_readable(iterator):
    iterator.initialize(Dataset.range(5))
    assert iterator.get_next() == [0, 1, 2]
    with pytest.raises(di.OutOfRangeError):
        iterator.get_next()
    assert iterator.get_next("/device:CPU:2") == 4
    assert iterator.get_next_as_optional() == [3, None, None]
    iterator.initialize()
    assert list(iterator) == [[0, 1, 2], [3, 4, None]]


def test_a_repeated_name_takes_turns(iterator):
    iterator.initialize(Dataset.range(6))
    assert [iterator.get_next("/cpu:1") for _ in range(4)] == [0, 2, 3, 5]


def test_leading_too_far_is_an_error_that_loses_nothing(iterator):
    iterator.initialize(Dataset.range(30))
    assert [iterator.get_next(0) for _ in range(3)] == [0, 3, 6]
    with pytest.raises(di.DistinputError, match="3 elements ahead"):
        iterator.get_next(0)
    assert [iterator.get_next(1), iterator.get_next(2), iterator.get_next(0)] == [1, 2, 9]


def test_no_more_is_made_ahead_than_was_asked_for(iterator, tmp_path):
    tally = Tally(tmp_path / "calls")
    iterator.initialize(Dataset.range(10_000).map(tally))
    for taken in (3, 60):
        while iterator.get_next()[-1] < taken - 1:
            pass
        assert taken < settled(lambda: len(tally.calls), 0.3) <= taken + 3 * (2 + 1)


def test_bad_arguments(iterator):
    numbers = Dataset.range(3)
    for error, call in [
        (ValueError, lambda: di.MultiDeviceIterator(numbers, [])),
        (ValueError, lambda: di.MultiDeviceIterator(numbers, ["/cpu:0"], max_buffer_size=0)),
        (ValueError, lambda: di.MultiDeviceIterator(numbers, ["/cpu:0"], prefetch_buffer_size=-1)),
        (ValueError, lambda: di.MultiDeviceIterator(numbers, ["/cpu:0"], source_device="/gpu:0")),
        (ValueError, lambda: di.MultiDeviceIterator(numbers, ["/cpu:0"], source_device="left")),
        (TypeError, lambda: di.MultiDeviceIterator([1], ["/cpu:0"])),
        (ValueError, lambda: iterator.get_next("/gpu:0")),
        (ValueError, lambda: iterator.get_next(3)),
        (TypeError, lambda: iterator.initialize([1])),
    ]:
        with pytest.raises(error):
            call()
