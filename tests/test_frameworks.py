"""`to_torch` and `to_jax`: values, isolation, checkpoints and the background thread."""

import signal
import subprocess
import sys
import threading
import weakref
from collections import UserDict, namedtuple
from dataclasses import dataclass
from itertools import count, islice

import numpy as np
import pytest

from distinput import Dataset
from distinput.errors import CheckpointError, DataError, StallError
from distinput.frameworks import DeviceBatches, read_ahead, to_jax, to_torch
from distinput.progress_bar import progress
from distinput.ragged import Ragged
from distinput.values import PerReplica, ReplicaStep

pytestmark = pytest.mark.filterwarnings("error")
Pair = namedtuple("Pair", "x y")
PATIENCE = 30


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


class Target:
    """A framework and a device. Skips the test if either is missing."""

    def __init__(self, name):
        self.framework, self.device = name.split("-")
        module = pytest.importorskip(self.framework)
        is_torch = self.framework == "torch"
        if self.device == "cuda" and not (
            module.cuda.is_available() if is_torch else module.default_backend() == "gpu"
        ):
            pytest.skip("needs a GPU")
        self._wrap, self._type = (to_torch, module.Tensor) if is_torch else (to_jax, module.Array)

    def wrap(self, batches, **options):
        return self._wrap(batches, self.device, **options)

    def one(self, batch):
        (converted,) = self.wrap([batch])
        return converted

    def read(self, leaf):
        """`leaf` as a NumPy array, once it has been seen to be on the device."""
        assert isinstance(leaf, self._type)
        assert self.device in str(leaf.device).lower()
        return np.asarray(leaf.cpu() if self.framework == "torch" else leaf)


@pytest.fixture(params=["torch-cpu", "jax-cpu", "torch-cuda", "jax-cuda"])
def target(request):
    return Target(request.param)


@pytest.fixture(params=["torch-cpu", "torch-cuda"])
def torch_target(request):
    return Target(request.param)


def prefetch_threads():
    return [thread for thread in threading.enumerate() if thread.name == "distinput-prefetch"]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    for thread in prefetch_threads():
        thread.join(PATIENCE)
    assert not prefetch_threads()


def numbers(batches):
    return [int(batch) for batch in batches]


def read_only(array):
    array.flags.writeable = False
    return array


# Values

ARRAYS = {
    "matrix": np.arange(6, dtype=np.float32).reshape(2, 3),
    "scalar": np.int32(7),
    "bool scalar": np.True_,
    "zero rows": np.empty((0, 3), np.uint8),
    "reversed": np.arange(6, dtype=np.int16)[::-2],
    "transposed": np.arange(6, dtype=np.float16).reshape(2, 3).T,
    "broadcast": np.broadcast_to(np.int8(3), (2, 2)),
    "big-endian": np.arange(4, dtype=">i4"),
    "read-only": read_only(np.arange(4, dtype=np.uint32)),
    "unaligned": np.frombuffer(bytes(range(9)), np.int32, offset=1),
    "complex": np.array([1 + 2j], np.complex64),
}


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_an_array_keeps_its_values_shape_and_dtype(target, array):
    expected = np.asarray(array, array.dtype.newbyteorder("="))
    np.testing.assert_array_equal(target.read(target.one(array)), expected, strict=True)


def test_bfloat16_arrives_as_bfloat16(target):
    converted = target.one(np.array([1.5, -2], pytest.importorskip("ml_dtypes").bfloat16))
    assert "bfloat16" in str(converted.dtype)
    assert converted.tolist() == [1.5, -2]


def test_a_nest_keeps_its_structure_and_order(target):
    batch = target.one({"b": Pair(np.ones(2), (3, None)), "a": [[1, 2], [3, 4]], "c": [np.ones(1), "x"]})
    assert list(batch) == ["b", "a", "c"]
    assert target.read(batch["b"].x).tolist() == [1, 1]
    assert target.read(batch["b"].y[0]) == 3 and batch["b"].y[1] is None
    assert target.read(batch["a"]).tolist() == [[1, 2], [3, 4]]
    assert target.read(batch["c"][0]).tolist() == [1] and batch["c"][1] == "x"


def test_what_is_not_a_number_stays_on_the_host(target):
    dates = np.array(["2020-01-01"], "datetime64[D]")
    leaves = ("a", b"\0", ["a"], np.array(["a", None]), np.array(["a"]), dates, dates[0], dates - dates)
    for converted, leaf in zip(target.one(leaves), leaves, strict=True):
        assert type(converted) is type(leaf)
        np.testing.assert_array_equal(converted, leaf, strict=True)


def test_ragged_leaves_stay_ragged(target):
    offsets = np.array([0, 1, 3])
    tokens, words = target.one(
        (Ragged(np.arange(3), offsets), Ragged(np.array(list("abc"), object), offsets))
    )
    assert [target.read(row).tolist() for row in tokens] == [[0], [1, 2]]
    assert target.read(tokens.offsets).tolist() == [0, 1, 3]
    assert words.offsets is not offsets and words[1].tolist() == ["b", "c"]


def test_steps_convert_values_and_masks_but_not_the_count(target):
    mask = np.array([True, False])
    step = target.one(ReplicaStep({"x": np.arange(2)}, mask, np.int64(3)))
    assert target.read(step.value["x"]).tolist() == [0, 1]
    assert target.read(step.mask).tolist() == [True, False]
    assert type(step.count) is int and step.count == 3

    padded = target.one(PerReplica([np.arange(2)], 1, (mask,)))
    assert target.read(padded.masks[0]).tolist() == [True, False]
    step = target.one(PerReplica([np.arange(2), None], 2))
    assert target.read(step.values[0]).tolist() == [0, 1] and step.values[1] is None
    assert [target.read(mask).tolist() for mask in step.masks] == [[True, True], []]
    assert type(step.count) is int and step.count == 2


def test_changing_a_batch_in_place_harms_nothing(torch_target):
    shared, words, cells = np.arange(3), np.array(["a"], object), np.array([[1], None], object)
    batches = torch_target.wrap([(shared, read_only(np.ones(2)), words, cells)] * 4)
    for _ in range(2):
        for x, y, host_words, host_cells in batches:
            assert (x.tolist(), y.tolist(), host_words[0], host_cells[0]) == ([0, 1, 2], [1, 1], "a", [1])
            x.add_(1)
            y.zero_()
            host_words[0] = "b"
            host_cells[0].append(2)
    assert shared.tolist() == [0, 1, 2]


def test_a_source_may_reuse_its_memory(target):
    def refill():
        memory = np.empty(1 << 20, np.uint8)
        slot = memory[-memory.ctypes.data % 64 :][: 1 << 19]  # JAX aliases arrays that are aligned.
        for number in range(20):
            slot[:] = number
            yield slot

    batches = list(target.wrap(refill()))
    assert [set(target.read(batch)[::4096].tolist()) for batch in batches] == [{n} for n in range(20)]


def test_the_source_arrays_are_let_go(torch_target):
    references = []

    def fresh():
        array = np.ones(4)
        references.append(weakref.ref(array))
        return array

    batches = list(torch_target.wrap(fresh() for _ in range(3)))
    assert len(batches) == 3 and [reference() for reference in references] == [None] * 3


@dataclass(frozen=True, slots=True)
class Example:
    ids: object
    name: str


def test_dataclasses_and_mappings_are_converted(target):
    original = Example(UserDict(x=np.ones(2, np.float32)), "a")
    found = target.one(original)
    assert (type(found), type(found.ids), found.name) == (Example, dict, "a")
    assert target.read(found.ids["x"]).tolist() == [1, 1] and type(original.ids["x"]) is np.ndarray


def test_a_dtype_that_torch_lacks_is_named(torch):
    if np.dtype(np.longdouble).itemsize == 8:
        pytest.skip("longdouble is float64 here")
    with pytest.raises(DataError, match="torch has no float"):
        list(to_torch([np.ones(1, np.longdouble)]))


def test_torch_uses_its_default_device(torch):
    with torch.device("meta"):
        batches = to_torch([np.ones(2)])
    assert [batch.device.type for batch in batches] == ["meta"]


@pytest.mark.parametrize(
    "value", [np.int64(2**31), np.array([0, -(2**31) - 1], ">i8"), np.array([2**32], np.uint64), 1e300]
)
def test_jax_refuses_a_value_that_32_bits_cannot_hold(jax, value):
    with pytest.raises(DataError, match=r"does not fit in \w+32.*jax_enable_x64"):
        list(to_jax([value]))
    with jax.enable_x64(True):
        (batch,) = to_jax([value])
    assert batch.tolist() == np.asarray(value).tolist()


def test_jax_narrows_values_that_fit(jax):
    integers, floats = np.array([-(2**31), 2**31 - 1]), np.array([0.1, np.inf, np.nan, 1e-300])
    (batch,) = to_jax([(integers, floats, integers[:0])])
    assert [leaf.dtype for leaf in batch] == [np.int32, np.float32, np.int32]
    assert batch[0].tolist() == integers.tolist()
    np.testing.assert_array_equal(batch[1], floats.astype(np.float32))


def test_jax_takes_a_sharding(jax):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("rows",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    (batch,) = to_jax([np.arange(4)], sharding)
    assert batch.sharding == sharding and batch.tolist() == [0, 1, 2, 3]


def test_bad_arguments_are_refused_where_they_are_written(torch, jax):
    with pytest.raises(TypeError, match="iterable"):
        to_torch(3)
    with pytest.raises(ValueError, match="prefetch"):
        to_torch([], prefetch=-1)
    with pytest.raises(TypeError, match="device"):
        to_jax([], 0)


def test_importing_loads_no_framework():
    code = "import sys, distinput.frameworks; print({'torch', 'jax', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


# Streams on a GPU


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_busy_gpu_still_sees_every_batch_whole(torch, own_stream):
    """Kernels queue up far behind the loop, so memory that was reused too early would show."""
    batches = Target("torch-cuda").wrap(np.full(1 << 22, number, np.int32) for number in range(40))
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        bounds = []
        for batch in batches:
            torch.cuda._sleep(20_000_000)
            bounds.append(torch.stack(batch.aminmax()))
        assert torch.stack(bounds).tolist() == [[number, number] for number in range(40)]


def test_an_idle_gpu_waits_for_the_copy(torch):
    source = [np.full(1 << 25, number, np.int32) for number in range(1, 5)]
    lasts = [batch[-1].clone() for batch in Target("torch-cuda").wrap(source, prefetch=0)]
    assert numbers(lasts) == [1, 2, 3, 4]


# Checkpoints


class Epochs:
    """Yields `100 * epoch + step`. As with a `Dataset`, only its iterator has a state."""

    def __init__(self, length=6):
        self.length, self.next_epoch, self.iterators = length, 0, []

    def __iter__(self):
        self.iterators.append(EpochIterator(self))
        self.next_epoch += 1
        return self.iterators[-1]

    def cardinality(self):
        return self.length

    __len__ = cardinality
    epoch = property(lambda self: self.next_epoch)

    def set_epoch(self, epoch):
        self.next_epoch = epoch


class EpochIterator:
    def __init__(self, source):
        self.source, self.epoch, self.step = source, source.next_epoch, 0
        self.ended = self.closed = False
        self.reads = threading.Semaphore(0)

    def __iter__(self):
        return self

    def __next__(self):
        self.reads.release()
        if self.closed or self.step == self.source.length:
            self.ended = True
            raise StopIteration
        self.step += 1
        return np.int32(100 * self.epoch + self.step - 1)

    def close(self):
        self.closed = True

    def state_dict(self):
        return at(self.epoch + 1, 0) if self.ended else at(self.epoch, self.step)

    def load_state_dict(self, state):
        if "epoch" not in state:
            raise CheckpointError("no epoch")
        self.epoch, self.step, self.ended = state["epoch"], state["step"], False
        self.source.next_epoch = self.epoch + 1


class StatefulEpochs(Epochs):
    """As with a distributed dataset, the iterable has a state too."""

    loaded = None

    def __iter__(self):
        iterator = super().__iter__()
        if self.loaded:
            iterator.load_state_dict(self.loaded)
            self.loaded = None
        return iterator

    def state_dict(self):
        return self.loaded or (self.iterators[-1].state_dict() if self.iterators else at(0, 0))

    def load_state_dict(self, state):
        self.loaded = state


def at(epoch, step):
    return {"epoch": epoch, "step": step}


def wait_for_reads(iterator, number):
    assert all(iterator.reads.acquire(timeout=PATIENCE) for _ in range(number))


SOURCES = {"dataset": Epochs, "distributed": StatefulEpochs, "iterator": lambda: iter(Epochs())}
each_source = pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
each_iterable = pytest.mark.parametrize("make", [Epochs, StatefulEpochs])


@each_source
@pytest.mark.parametrize("prefetch", [0, 2, 10])
def test_the_state_is_as_of_the_last_batch_yielded(torch, make, prefetch):
    batches = to_torch(make(), prefetch=prefetch)
    assert batches.state_dict() == at(0, 0)
    iterator = iter(batches)
    assert iterator.state_dict() == at(0, 0)
    for step, batch in enumerate(iterator):
        assert batch == step
        assert batches.state_dict() == iterator.state_dict() == at(0, step + 1)
    assert batches.state_dict() == iterator.state_dict() == at(1, 0)


@each_source
@pytest.mark.parametrize("taken", range(1, 7))
def test_a_state_saved_after_a_break_restores_the_rest(torch, make, taken):
    batches = to_torch(make())
    assert numbers(islice(batches, taken)) == list(range(taken))
    state = batches.state_dict()
    for restored in (to_torch(make()), batches):
        restored.load_state_dict(state)
        assert restored.state_dict() == state
        assert numbers(restored) == list(range(taken, 6))


@each_source
def test_an_iterator_loads_a_state_and_drops_what_it_read_ahead(torch, make):
    iterator = iter(to_torch(make()))
    assert next(iterator) == 0
    with pytest.raises(CheckpointError):
        iterator.load_state_dict({})
    assert next(iterator) == 1
    for _ in range(2):
        iterator.load_state_dict(at(3, 4))
        assert iterator.state_dict() == at(3, 4)
        assert numbers(iterator) == [304, 305]
    iterator.close()
    with pytest.raises(ValueError, match="ended"):
        iterator.load_state_dict(at(0, 0))


@each_iterable
def test_each_iter_starts_an_epoch_and_ends_the_one_before(torch, make):
    source = make(3)
    batches = to_torch(source)
    first = iter(batches)
    assert next(first) == 0
    assert numbers(batches) == [100, 101, 102]
    assert list(first) == [] and first.state_dict() == at(0, 1)
    assert [iterator.closed for iterator in source.iterators] == [True, False]
    batches.load_state_dict(at(7, 2))
    assert numbers(batches) + numbers(batches) == [702, 800, 801, 802]
    assert batches.cardinality() == 3


def test_epochs_and_length_are_the_sources(torch):
    source = Epochs(3)
    batches = to_torch(source)
    assert (len(batches), batches.epoch, batches.state_dict(), batches.epoch) == (3, 0, at(0, 0), 0)
    batches.set_epoch(4)
    assert next(unfinished := iter(batches)) == 400 and batches.epoch == 5
    batches.set_epoch(2)
    assert list(unfinished) == [] and numbers(batches) == [200, 201, 202]
    batches.load_state_dict(at(7, 1))
    batches.set_epoch(batches.epoch)
    assert numbers(batches) == [701, 702]


def test_a_state_loads_into_another_batch_size_if_not_strict(torch):
    batches = to_torch(Dataset.range(8).batch(2))
    next(iter(batches))
    resumed = to_torch(Dataset.range(8).batch(3))
    resumed.load_state_dict(batches.state_dict(), strict=False)
    assert [batch.tolist() for batch in resumed] == [[2, 3, 4], [5, 6, 7]]


def test_close_ends_the_thread_and_the_source(torch):
    source, closed = Epochs(), []
    source.close = lambda: closed.append(True)
    batches = to_torch(source)
    next(iterator := iter(batches))
    batches.close()
    assert list(iterator) == [] and closed and source.iterators[0].closed and not prefetch_threads()


def test_an_unknown_length_is_a_type_error(torch):
    batches = to_torch(number for number in range(2))
    with pytest.raises(TypeError):
        len(batches)
    assert batches and numbers(list(batches)) == [0, 1]


def test_a_plain_iterable_has_no_state(torch):
    batches = to_torch([1, 2])
    for ask in (batches.state_dict, lambda: batches.load_state_dict({}), batches.cardinality):
        with pytest.raises(TypeError, match="list of batches"):
            ask()
    assert numbers(batches) == [1, 2]


def test_a_failing_state_dict_troubles_only_its_caller(torch):
    batches = to_torch(to_torch([1, 2]))
    assert numbers(batches) == [1, 2]
    with pytest.raises(TypeError, match="state_dict"):
        batches.state_dict()


# The thread


@pytest.mark.parametrize("prefetch", [0, 1, 3])
def test_it_reads_exactly_prefetch_batches_ahead(torch, prefetch):
    source = iter(Epochs())
    iterator = iter(to_torch(source, prefetch=prefetch))
    next(iterator)
    wait_for_reads(source, 1 + prefetch)
    iterator.close()
    assert source.step == 1 + prefetch


def test_the_users_iterator_is_not_closed_and_loses_nothing_at_a_break(torch):
    source = iter(Epochs(50))
    batches = to_torch(source)
    assert [number for _ in range(20) for number in numbers(islice(batches, 3))] == list(range(50))
    assert not source.closed


class Scripted:
    """Yields or raises each outcome in turn, and then blocks until it is closed."""

    def __init__(self, *outcomes):
        self.outcomes = list(outcomes)
        self.blocked, self.closed = threading.Event(), threading.Event()

    def __iter__(self):
        script = self

        class Iterator:
            close = script.closed.set

            def __next__(self):
                if not script.outcomes:
                    script.blocked.set()
                    script.closed.wait()
                    raise StopIteration
                outcome = script.outcomes.pop(0)
                if isinstance(outcome, BaseException):
                    raise outcome
                return outcome

        return Iterator()


def test_errors_come_in_order_and_a_stall_can_be_retried(torch):
    stall, failure = StallError("worker 0"), DataError("bad record")
    iterator = iter(to_torch(Scripted(0, 1, stall, stall, 2, failure, StopIteration()), prefetch=5))
    outcomes = []
    for _ in range(6):
        try:
            outcomes.append(int(next(iterator)))
        except (StallError, DataError) as error:
            outcomes.append(error)
    assert outcomes == [0, 1, stall, stall, 2, failure]
    assert list(iterator) == []


def test_a_break_wakes_a_blocked_source(torch):
    source = Scripted(0)
    batches = to_torch(source)
    for _ in batches:
        assert source.blocked.wait(PATIENCE)
        break
    assert source.closed.is_set()


def test_a_break_closes_a_generator(torch):
    closed = threading.Event()

    class Endless:
        def __iter__(self):
            try:
                yield from count()
            finally:
                closed.set()

    batches = to_torch(Endless())
    assert numbers(islice(batches, 2)) == [0, 1]
    assert closed.wait(PATIENCE)


def test_a_break_does_not_wait_for_a_source_that_cannot_be_woken(torch, monkeypatch):
    monkeypatch.setattr(read_ahead, "GRACE_SECONDS", 0.01)
    blocked, released = threading.Event(), threading.Event()

    def slow():
        yield 0
        blocked.set()
        released.wait()
        yield from (1, 2)

    batches = to_torch(slow())
    for _ in batches:
        assert blocked.wait(PATIENCE)
        break
    released.set()
    assert numbers(batches) == [1, 2]


def when_blocked(source, action):
    thread = threading.Thread(target=lambda: source.blocked.wait(PATIENCE) and action())
    thread.start()
    return thread


def test_close_wakes_a_consumer_in_another_thread(torch):
    source = Scripted()
    iterator = iter(to_torch(source))
    closer = when_blocked(source, iterator.close)
    assert list(iterator) == []
    closer.join()


def test_ctrl_c_ends_the_thread_though_the_traceback_is_kept(torch):
    source, consumer, interrupted = Scripted(0), threading.get_ident(), threading.Event()

    def interrupt(*_):
        if not interrupted.is_set():
            interrupted.set()
            raise KeyboardInterrupt

    def press_until_heard():  # A signal that lands just before a wait begins does not wake it.
        while not interrupted.wait(0.02):
            signal.pthread_kill(consumer, signal.SIGINT)

    before = signal.signal(signal.SIGINT, interrupt)
    presser = when_blocked(source, press_until_heard)
    try:
        with pytest.raises(KeyboardInterrupt) as kept:
            list(to_torch(source, prefetch=0))
    finally:
        presser.join()
        signal.signal(signal.SIGINT, before)
    assert kept.tb is not None and source.closed.is_set()


def test_progress_wraps_batches_of_unknown_number(capsys):
    batches = DeviceBatches(["a", "b"], lambda batch: lambda: batch, prefetch=1)
    assert list(progress(batches)) == ["a", "b"]
    assert "2/2" in capsys.readouterr().err
