from collections import deque

import pytest

from distinput.runtime.transport.shared_memory import SlotPool, key_of

MB = 1 << 20


@pytest.mark.parametrize("budget", [1 * MB, 7 * MB // 2, 4 * MB])
def test_slots_are_used_again_though_the_readers_step_is_over_the_budget(budget):
    pool, buffered, held, used = SlotPool(0, "", 1, budget), deque(), None, set()
    for _ in range(20):
        while len(buffered) < 3:
            buffered.append(pool.allocate(MB)[0])
            used.add(buffered[-1].slot)
        if held:
            pool.release(key_of(held), 0)
        pool.retire(held := buffered.popleft())
    assert len(used) == 4


def test_a_short_last_chunk_takes_the_smallest_free_slot_that_it_does_not_waste():
    pool = SlotPool(0, "", 1, 64 * MB)
    small, large = regions = [pool.allocate(size)[0] for size in (3 * MB, 6 * MB)]
    for region in regions:
        pool.retire(region)
    assert pool.lent_bytes == 9 * MB
    for region in reversed(regions):
        pool.release(key_of(region), 0)
    assert pool.lent_bytes == 0
    assert pool.allocate(MB // 2)[0].slot not in (small.slot, large.slot)
    assert [pool.allocate(2 * MB)[0].slot for _ in range(2)] == [small.slot, large.slot]


def test_values_that_a_user_keeps_take_only_part_of_the_room():
    pool = SlotPool(0, "", 1, 8 * MB)
    for _ in range(6):
        pool.retire(pool.allocate(MB)[0])
    assert pool.lent_bytes == 2 * MB
