"""Values on their way through shared memory."""

import tracemalloc
import weakref

import numpy as np
import pytest

from distinput.runtime.transport.serialization import pack, unpack
from distinput.runtime.transport.shared_memory import SlotPool, open_region

torch = pytest.importorskip("torch")


class Values:
    def __init__(self, *values):
        self.elements = lambda: list(values)


def packed(*values):
    pool = SlotPool(0, "", 1, 1 << 20)
    return open_region(*pack([Values(*values)], pool.allocate), list)


def through_memory(*values):
    memory = packed(*values)
    return unpack(memory), np.frombuffer(memory, np.uint8)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "complex64", "float8_e4m3fn"])
def test_a_tensor_arrives_as_a_view(dtype):
    sent = (torch.arange(600_000) % 7).reshape(-1, 3).to(getattr(torch, dtype)).T
    [got], memory = through_memory(sent)
    assert (type(got), got.dtype, got.tolist()) == (torch.Tensor, sent.dtype, sent.tolist())
    assert got.data_ptr() == memory.ctypes.data


def test_unusual_tensors_keep_what_makes_them_so():
    plain = torch.tensor(1.5, dtype=torch.bfloat16), torch.empty(0, 3), torch.tensor([1j]).conj()
    got, _ = through_memory(*plain, torch.ones(2, requires_grad=True), torch.eye(2).to_sparse())
    assert all(map(torch.equal, got, plain, strict=False))
    assert got[3].requires_grad and got[4].is_sparse


def test_encoded_files_are_copied_out_once():
    files = np.array([bytes([number]) * 50_000 for number in range(40)], object).reshape(20, 2)
    sent = {"bytes": files, "names": np.array(["é", "\ud800", ""], object), "labels": np.arange(20)}
    memory = packed(sent)
    tracemalloc.start()
    try:
        [got] = unpack(memory)
        assert tracemalloc.get_traced_memory()[1] < 1.1 * len(memory)
    finally:
        tracemalloc.stop()
    assert all(np.array_equal(got[name], sent[name]) for name in sent)
    mapping = weakref.ref(memory)
    del memory
    assert mapping() is None  # No value keeps the slot in use.
