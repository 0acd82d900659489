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
