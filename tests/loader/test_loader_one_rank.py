"""The loader in one process, beside torch's."""

import gc
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import pytest
from support import actor_processes, eventually

import distinput as di

pytest.importorskip("torch")
import torch
from launching import BadSample, Failing, Noisy, Split, Unsplit, flat, listed, saved
from torch.utils import data

from distinput.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Mixed(data.Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, key):
        return {"x": torch.full((2,), key), "parts": [np.float32(key), str(key)], "pair": (key, key / 2)}


class Columns(data.Dataset):
    """Reads a batch at once, and gives it in a form of its own."""

    def __len__(self):
        return 11

    def __getitems__(self, keys):
        return {"keys": torch.tensor(keys)}


class Counting(Unsplit):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch] * 2)


def as_is(value):
    return value


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Mixed(), {}),
        (Mixed(), {"batch_size": 4}),
        (Mixed(), {"batch_size": 4, "drop_last": True}),
        (Mixed(), {"batch_size": None}),
        (Mixed(), {"batch_size": 3, "collate_fn": as_is}),
        (Mixed(), {"batch_size": 2, "sampler": [7, 7, 1]}),
        (Mixed(), {"batch_sampler": [[3], [1, 4, 1], [5, 9]]}),
        (data.Subset(Mixed(), [4, 2, 9]), {"batch_size": 2}),
        (Columns(), {"batch_size": 4, "collate_fn": as_is}),
        ({"a": 1, (1, 2): 2}, {"sampler": [(1, 2), "a"]}),
        (torch.arange(7), {"batch_size": None, "sampler": data.BatchSampler(range(7), 3, False)}),
        (range(9), {"batch_size": 2, "sampler": data.DistributedSampler(range(9), 4, 1)}),
        (Split(range(7)), {"batch_size": 3}),
        ([], {}),
    ],
)
def test_batches_and_length_are_torchs(dataset, options):
    ours, theirs = DataLoader(dataset, **options), data.DataLoader(dataset, **options)
    assert repr(list(iter(ours))) == repr(list(iter(theirs)))
    if isinstance(dataset, Split):
        with pytest.raises(TypeError, match="no len"):
            len(ours)
    else:
        assert len(ours) == len(theirs)


@pytest.mark.parametrize(
    ("dataset", "options", "name"),
    [
        (range(4), {"shuffle": True, "sampler": [0]}, "sampler"),
        (range(4), {"prefetch_factor": 2}, "prefetch_factor"),
        (range(4), {"presharded": "yes"}, "presharded"),
        (range(4), {"group": True}, "group"),
        (range(4), {"count": 3}, "count"),
        (range(4), {"sampler": itertools.repeat(0)}, "endless"),
        (di.Dataset.range(4), {"shuffle": True}, "shuffle"),
        (di.Dataset.range(4).batch(2), {}, "batch_size=None"),
    ],
)
def test_bad_arguments_are_refused_by_name(dataset, options, name):
    with pytest.raises((TypeError, ValueError), match=name):
        iter(DataLoader(dataset, **options))


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_launched_rank_needs_its_process_group(variable, monkeypatch):
    monkeypatch.setenv(variable, "4")
    assert len(DataLoader(range(40), 2)) == 5
    with pytest.raises(di.DistinputError, match="init_process_group"):
        iter(DataLoader(range(40), 2))
    assert len(list(DataLoader(range(40), 2, group=False))) == 20


def test_no_workers_means_no_ray():
    script = (
        "import sys, distinput.torch as t; list(t.DataLoader(range(9), 2, True)); print('ray' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_the_seed_comes_from_torchs_generator():
    def first_epoch(torch_seed, **options):
        torch.manual_seed(torch_seed)
        return listed(DataLoader(Noisy(20), 4, shuffle=True, **options))

    assert first_epoch(1) == first_epoch(1) != first_epoch(2)
    assert first_epoch(1, seed=0) == first_epoch(2, seed=0)
    generators = [torch.Generator().manual_seed(5) for _ in range(2)]
    assert first_epoch(1, generator=generators[0]) == first_epoch(2, generator=generators[1])


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Noisy(14), 4, shuffle=True),
        lambda: DataLoader(data.Subset(Noisy(30), range(14)), 4, drop_last=True),
        lambda: DataLoader(Noisy(9), 4, sampler=data.WeightedRandomSampler([1.0] * 9, 14)),
        lambda: DataLoader(Noisy(14), 4, sampler=data.RandomSampler(range(14), generator=torch.Generator())),
        lambda: DataLoader(Noisy(14), 4, sampler=data.DistributedSampler(range(14), 1, 0)),
        lambda: DataLoader(Noisy(9), batch_sampler=[[1, 2], [3], [4, 4, 8]]),
        lambda: DataLoader(range(14), 4, collate_fn=lambda keys: torch.rand(len(keys))),
        lambda: DataLoader(di.Dataset.range(30).filter(lambda k: k % 2).shuffle(8), 4),
        lambda: DataLoader(Counting(None), 1),
    ],
)
def test_a_resume_at_any_step_goes_on_as_the_unbroken_run(make):
    def two_epochs(loader):
        return [(batch.tolist(), saved(loader)) for _ in range(loader.epoch, 2) for batch in loader]

    unbroken = two_epochs(make())
    batches, middle = [batch for batch, _ in unbroken], len(unbroken) // 2
    assert batches[:middle] != batches[middle:]
    for step, (_, state) in enumerate(unbroken, 1):
        (loader := make()).load_state_dict(state)
        assert [batch for batch, _ in two_epochs(loader)] == batches[step:]


def test_a_checkpoint_that_does_not_fit_is_refused():
    class Stateful:
        rng = np.random.default_rng(0)

        def __iter__(self):
            return iter(self.rng.permutation(20))

    next(iter(loader := DataLoader(range(20), 4, sampler=Stateful())))
    with pytest.raises(di.CheckpointError, match="length 20"):
        DataLoader(range(21), 4, sampler=Stateful()).load_state_dict(loader.state_dict())
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(di.CheckpointError, match="sampler's order"):
        iter(loader)


def test_a_mix_may_change_its_weights_at_a_resume():
    def loader_of(odd):
        sources = {"even": di.Dataset.range(0, 99, 2), "odd": di.Dataset.range(1, 99, 2)}
        return DataLoader(di.Dataset.sample_from_datasets(sources, {"even": 1, "odd": odd}), 8)

    first = next(iter(loader := loader_of(1))).tolist()
    (changed := loader_of(0)).load_state_dict(loader.state_dict(), strict=False)
    assert flat(listed(changed)) == [k for k in range(0, 99, 2) if k not in first]


def test_epochs_reach_the_dataset_unless_the_program_sets_them():
    loader = DataLoader(dataset := Counting(None), 2)
    assert [listed(loader) for _ in range(2)] == [[[0, 0]], [[1, 1]]]
    loader.set_epoch(7)
    assert listed(loader) == [[7, 7]] and loader.epoch == 8
    dataset.set_epoch(3)
    assert [listed(loader) for _ in range(2)] == [[[3, 3]]] * 2


def test_an_iterator_that_is_never_read_uses_up_no_epoch():
    next(iter(loader := DataLoader(range(6), 2)))
    loader.load_state_dict(loader.state_dict())
    iter(loader)
    assert loader.epoch == 0 and listed(loader) == [[2, 3], [4, 5]]


def test_skip_passes_over_steps_without_reading_them():
    (loader := DataLoader(Failing(), 3)).skip(2)
    assert listed(loader) == [[6, 7, 8], [9, 10, 11]]


def test_an_error_is_the_datasets_own_and_the_loop_goes_on():
    batches = iter(loader := DataLoader(Failing(), 4, count=lambda batch: batch.sum()))
    assert next(batches).tolist() == [0, 1, 2, 3] and loader.count == 6
    with pytest.raises(BadSample, match=r"dataset\[5\]") as caught:
        next(batches)
    assert caught.traceback[-1].name == "__getitem__"
    assert listed(batches) == [[8, 9, 10, 11]]
    assert loader.stats()["readers"]["this rank"]["steps"] == 3


class Scripted(data.Dataset):
    """Calls `script(self, key)`, so that one set of workers serves many tests."""

    tag = None

    def __len__(self):
        return 24

    def __getitem__(self, key):
        return self.script(self, key)


def tag_worker(number):
    info = data.get_worker_info()
    info.dataset.tag = number, info.num_workers, info.seed == torch.initial_seed()


@pytest.fixture(scope="module")
def shared(ray_session):
    options = {"num_workers": 2, "worker_init_fn": tag_worker, "collate_fn": as_is}
    with DataLoader(Scripted(), 4, shuffle=True, **options) as loader:
        yield loader


@pytest.fixture
def scripted(shared):
    def load(script, persistent=False, **attributes):
        shared.persistent_workers = persistent
        vars(shared.dataset).clear()
        vars(shared.dataset).update(script=script, **attributes)
        return shared

    return load


def test_workers_give_what_one_process_gives(scripted):
    loader = scripted(lambda _, key: Noisy(0)[key].tolist())
    alone = DataLoader(loader.dataset, 4, shuffle=True, collate_fn=as_is)
    alone.load_state_dict(loader.state_dict())
    assert [list(loader) for _ in range(2)] == [list(alone) for _ in range(2)]
    assert loader.stats()["readers"]["replica 0"]["steps"] == 6
    assert pickle.loads(pickle.dumps(DataLoader(range(3), num_workers=1))).num_workers == 1


def test_each_worker_is_set_up_and_knows_itself(scripted):
    loader = scripted(lambda dataset, _: (*dataset.tag, data.get_worker_info().dataset is dataset))
    assert set(flat(loader)) == {(0, 2, True, True), (1, 2, True, True)}


@pytest.mark.parametrize("persistent", [False, True])
def test_persistent_workers_keep_their_copy_until_the_dataset_changes(scripted, persistent):
    loader = scripted(lambda dataset, key: dataset.seen.append(key) or len(dataset.seen), persistent, seen=[])
    assert [max(flat(loader)) for _ in range(2)] == [12, 24 if persistent else 12]
    loader.dataset.seen = [0] * 100
    assert max(flat(loader)) == 112


def test_large_arrays_are_private_to_write_and_mapped_files_are_not_copied(scripted, tmp_path):
    def read(dataset, key):
        dataset.array[key] += 1
        dataset.tensor[key] += 2
        return (
            dataset.array[key],
            dataset.tensor[key].item(),
            dataset.mapped[key],
            dataset.mapped.base.filename,
        )

    np.arange(100).tofile(tmp_path / "tokens")
    mapped = np.memmap(tmp_path / "tokens", int, "r", offset=8)[9::2]
    loader = scripted(read, array=np.zeros(50_000), tensor=torch.zeros(50_000), mapped=mapped)
    for _ in range(2):
        assert sorted(flat(loader)) == [(1, 2, 10 + 2 * key, tmp_path / "tokens") for key in range(24)]


def test_workers_collate_large_samples_as_torch_does(scripted, monkeypatch):
    def sample(_, key):
        image = torch.arange(8192.0).reshape(64, 128) + key
        return {"turned": image.T, "half": image.bfloat16(), "array": image.numpy(), "pair": (image, key)}

    loader = scripted(sample)
    monkeypatch.setattr(loader, "collate_fn", data.default_collate)
    for batch in loader:
        expected = data.default_collate([sample(None, key) for key in batch["pair"][1].tolist()])
        torch.testing.assert_close(batch, expected, check_stride=True)


def test_a_workers_error_keeps_its_type_and_traceback(scripted):
    batches, errors = iter(scripted(lambda _, key: Failing()[key])), []
    for _ in range(6):
        try:
            next(batches)
        except BadSample as error:
            errors.append("".join(traceback.format_exception(error)))
    assert len(errors) == 1 and 'raise BadSample("no such image")' in errors[0]
    with pytest.raises(TypeError, match=r"cannot be pickled.*lock"):
        iter(scripted(None, lock=threading.Lock()))


def test_two_iterators_are_independent(scripted):
    loader = scripted(lambda _, key: key)
    first, second = map(flat, zip(*zip(loader, loader, strict=True), strict=True))
    assert first != second and sorted(first) == sorted(second) == list(range(24))


def test_a_killed_worker_changes_nothing(scripted, tmp_path):
    def die_once(_, key):
        if key == 9 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return Noisy(0)[key].tolist()

    state = (loader := scripted(die_once)).state_dict()
    broken = list(loader)
    loader.load_state_dict(state)
    assert (tmp_path / "died").exists() and list(loader) == broken


def test_an_iterable_dataset_is_read_once_and_resumes_with_other_workers(ray_session):
    before = actor_processes()
    loader = DataLoader(Split(range(21)), 4, num_workers=2)
    whole = listed(loader)
    assert whole[:4] == listed(data.DataLoader(Split(range(21)), 4, num_workers=2), 4)
    assert sorted(flat(whole)) == list(range(21))
    next(batches := iter(loader))
    (alone := DataLoader(Split(range(21)), 4)).load_state_dict(saved(loader))
    assert listed(alone) == listed(batches) == whole[1:]
    loader.dataset = Unsplit(range(21))
    assert flat(listed(loader)) == list(range(21))

    own = actor_processes() - before
    assert own
    del loader, batches
    gc.collect()
    eventually(lambda: not own & actor_processes())


def test_a_timeout_can_be_retried(ray_session, tmp_path):
    def wait_at_two(_, key):
        while key == 2 and not (tmp_path / "go").exists():
            time.sleep(0.05)
        return key

    (dataset := Scripted()).script = wait_at_two
    with DataLoader(dataset, 4, num_workers=1, timeout=2) as loader:
        batches = iter(loader)
        with pytest.raises(di.StallError):
            next(batches)
        (tmp_path / "go").touch()
        assert flat(listed(batches)) == list(range(24))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("workers", [0, 1])
def test_pin_memory_pins_every_tensor(ray_session, workers):
    with DataLoader(Mixed(), 4, num_workers=workers, pin_memory=True) as loader:
        batches = iter(loader)
        first, state = next(batches), loader.state_dict()
        rest = list(batches)
        assert all(batch["x"].is_pinned() and batch["pair"][0].is_pinned() for batch in [first, *rest])
        assert torch.cat([batch["x"].cuda() for batch in [first, *rest]])[:, 0].tolist() == list(range(11))
        loader.load_state_dict(state)
        assert repr(list(loader)) == repr(rest)


def test_pinning_ahead_keeps_the_order_and_the_position(scripted, monkeypatch):
    """With a stand-in for the accelerator."""
    monkeypatch.setattr("distinput.torch.loader.can_pin", lambda: True)
    monkeypatch.setattr("distinput.torch.iterator.pin_memory", lambda batch: ("pinned", batch))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: None)
    state = (loader := scripted(lambda _, key: key)).state_dict()
    plain = [(("pinned", batch), loader.epoch) for batch in loader]
    loader.load_state_dict(state)
    monkeypatch.setattr(loader, "pin_memory", True)
    first = next(iter(loader)), loader.epoch
    loader.load_state_dict(loader.state_dict())
    assert [first, *((batch, loader.epoch) for batch in loader)] == plain
