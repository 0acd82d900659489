"""The loader on the three ranks of a real process group."""

import os
import sys
import time
from unittest import mock

import pytest
from support import write_numbers

import distinput as di

pytest.importorskip("torch")
import launching
import torch
from launching import BadSample, Failing, Noisy, Split, Unsplit, error_of, flat, job, joined, listed, saved
from ray import cloudpickle
from torch import distributed
from torch.utils import data

from distinput.torch import DataLoader

cloudpickle.register_pickle_by_value(sys.modules[__name__])

SHARES = [range(30), range(30, 35), range(35, 35)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with job(3, tmp_path_factory.mktemp("group")) as run:
        yield run


def epoch_of(loader):
    """Batches, counts, and the state after the first step."""
    steps = [(batch.tolist(), loader.count, saved(loader)) for batch in loader]
    return [step[0] for step in steps], [step[1] for step in steps], steps[0][2]


def test_ranks_share_the_stream_of_one_process(run, tmp_path):
    files = write_numbers(tmp_path, [30, 1, 16])
    datasets = {
        "shuffled": (Noisy(47), {"shuffle": True}),
        "weighted": (Noisy(47), {"sampler": data.WeightedRandomSampler([1.0] * 47, 47)}),
        "iterable": (Unsplit(range(47)), {"presharded": False}),
        "pipeline": (di.Dataset.from_text(files).map(int).shuffle(8), {}),
    }

    def read(rank):
        torch.manual_seed(rank)
        return [epoch_of(DataLoader(dataset, 4, **options)) for dataset, options in datasets.values()]

    torch.manual_seed(0)
    for (dataset, options), ranks in zip(datasets.values(), zip(*run(read), strict=True), strict=True):
        batches, counts, states = zip(*ranks, strict=True)
        expected = listed(alone := DataLoader(dataset, 12, **options))
        assert joined(batches) == expected and counts == ([12, 12, 12, 11],) * 3
        assert states[0] == states[1] == states[2]
        alone.load_state_dict(states[1])
        assert listed(alone) == expected[1:]


def test_a_distributed_sampler_stands_for_its_shuffle(run):
    def read(_):
        loader = DataLoader(range(13), 2, sampler=(sampler := data.DistributedSampler(range(13), seed=4)))
        sampler.set_epoch(2)
        own = DataLoader(range(13), 2, sampler=sampler, presharded=True)
        return len(loader), listed(loader), len(own), listed(own)

    lengths, batches, own_lengths, own_batches = zip(*run(read), strict=True)
    (whole := data.DistributedSampler(range(13), 1, 0, seed=4)).set_epoch(2)
    assert lengths == own_lengths == (3, 3, 3) and flat(joined(batches)) == list(whole)
    assert list(map(len, joined(batches))) == [6, 4, 3]
    assert own_batches[1][0] == list(whole)[1:5:3] and sorted(flat(joined(own_batches))) == list(range(13))


def test_only_what_cannot_be_borrowed_is_repeated(run):
    def read(_):
        loader = DataLoader(range(4), count=lambda batch: (batch + 10).sum())
        return [(batch.item(), loader.is_repeat, loader.count) for batch in loader]

    assert list(zip(*run(read), strict=True))[1] == ((3, False, 13), (3, True, 13), (3, True, 13))


def test_what_is_ambiguous_or_unlike_is_refused_on_every_rank(run):
    def attempts(rank):
        by_rank = data.SubsetRandomSampler(range(rank, 9, 3))
        (elsewhere := DataLoader(range(9))).set_epoch(rank)
        loaders = {
            "presharded": [
                DataLoader(Split(range(9))),
                DataLoader(range(9), sampler=[0, 1, 2]),
                DataLoader(range(9 + rank)),
                DataLoader(range(9 + rank), presharded=False),
                DataLoader(torch.arange(9) + rank),
                DataLoader(range(9), sampler=by_rank),
            ],
            "group=": [DataLoader(range(9), sampler=data.DistributedSampler(range(9), 2, 0))],
            "batch_size": [DataLoader(range(9), 1 + rank)],
            "same state and epoch": [elsewhere],
        }
        return [
            cause for cause in loaders for each in loaders[cause] if cause not in str(error_of(each.__iter__))
        ]

    assert run(attempts) == [[]] * 3


def test_a_group_or_a_rank_can_have_a_loader_of_its_own(run):
    def read(rank):
        pair = distributed.new_group([0, 2])
        return listed(DataLoader(range(6), 3, group=False if rank == 1 else pair))

    assert run(read) == [[[0, 1, 2]], [[0, 1, 2], [3, 4, 5]], [[3, 4, 5]]]


def test_a_rank_that_does_not_come_is_named_and_may_come_later(run):
    def wait(rank):
        with mock.patch("distinput.torch.loader._MIN_MEETING_SECONDS", 0):
            return rank == 0 and str(error_of(DataLoader(range(3), timeout=0.2).__iter__))

    assert "rank 1, 2 to reach" in run(wait)[0]
    assert run(lambda _: listed(DataLoader(range(3)))) == [[[0]], [[1]], [[2]]]


class Reporting(Split):
    def __iter__(self):
        ranks = distributed.get_rank(), distributed.get_world_size(), int(os.environ["RANK"])
        return (torch.tensor([value, *ranks]) for value in super().__iter__())


def check_shares(run, make):
    """`make(rank)` gives a presharded loader of `SHARES`."""

    def read(rank):
        batches, counts, state = epoch_of(loader := make(rank))
        loader.load_state_dict(state)
        return batches, counts, listed(loader)

    batches, counts, resumed = zip(*run(read), strict=True)
    assert joined(resumed) == joined(batches)[1:]
    assert counts == (list(map(len, joined(batches))),) * 3
    return batches


@pytest.mark.parametrize("kind", ["iterable", "map", "batches", "pipeline"])
def test_uneven_shares_end_together(run, kind):
    def make(rank):
        share = SHARES[rank]
        if kind == "batches":
            sampler = [list(range(len(share)))[first : first + 4] for first in range(0, len(share), 4)]
            return DataLoader(share, batch_sampler=sampler, presharded=True)
        datasets = {
            "iterable": Split(share),
            "map": share,
            "pipeline": di.Dataset.range(share.start, share.stop),
        }
        return DataLoader(datasets[kind], 4, presharded=True)

    batches = check_shares(run, make)
    assert sorted(flat(joined(batches))) == list(range(35)) and len(batches[0]) == 4
    assert (batches[0][0], batches[1][0]) == ([0, 1, 2, 3], [30, 31, 32, 33])


def with_workers(dataset, **options):
    """A loader that borrows the workers of the one before it, since each takes seconds to import torch."""
    loader = DataLoader(dataset, 4, num_workers=1, **options)
    kept = launching.KEPT
    loader._workers = kept[0]._workers if kept else None
    kept.append(loader)
    return loader


def test_workers_share_the_stream_of_one_process(run):
    def read(rank):
        loader = with_workers(Noisy(47), shuffle=True, seed=3, count=lambda batch: batch[:, 0].sum())
        return *epoch_of(loader), listed(loader)

    batches, counts, _, second = zip(*run(read), strict=True)
    alone = DataLoader(Noisy(47), 12, shuffle=True, seed=3)
    assert [joined(batches), joined(second)] == [listed(alone), listed(alone)]
    assert counts[2] == [sum(row[0] for row in step) for step in joined(batches)]


def test_an_iterable_dataset_sees_the_workers_of_all_ranks(run):
    batches, _, states = zip(
        *run(lambda _: epoch_of(with_workers(Reporting(range(40)), presharded=False))), strict=True
    )
    assert sorted(flat(joined(batches))) == [[value, 0, 1, 0] for value in range(40)]
    assert [row[0] for row in batches[1][0]] == [1, 4, 7, 10]
    (alone := DataLoader(Split(range(40)), 12)).load_state_dict(states[0])
    assert flat(listed(alone)) == [row[0] for row in flat(joined(batches)[1:])]


def test_presharded_workers_report_their_rank(run):
    batches = check_shares(run, lambda rank: with_workers(Reporting(SHARES[rank]), presharded=True))
    assert sorted(flat(joined(batches))) == [
        [value, rank, 3, rank] for rank in range(3) for value in SHARES[rank]
    ]
    batches = check_shares(run, lambda rank: with_workers(SHARES[rank], shuffle=True, presharded=True))
    assert sorted(flat(joined(batches))) == list(range(35))


def test_an_error_is_raised_on_every_rank_at_the_same_step(run):
    errors = run(lambda _: error_of(iter(with_workers(Failing())).__next__))
    assert {type(error) for error in errors} == {BadSample}
    assert all("dataset[5]" in "".join(error.__notes__) for error in errors)


def test_a_slow_rank_reads_on_after_the_first_has_closed(run):
    def read(rank):
        with with_workers(Noisy(120)) as loader:
            batches = iter(loader)
            time.sleep(2 * (rank == 2))
            return len(listed(batches, 9))

    assert run(read) == [9, 9, 9]


def test_a_rank_that_has_ended_is_not_waited_for(run):
    def read(rank):
        pair = distributed.new_group([0, 1])
        if rank < 2:
            listed(DataLoader(range(4), group=pair))
        if rank == 1:
            distributed.destroy_process_group(pair)
        return rank == 0 and str(error_of(DataLoader(range(4), group=pair).__iter__))

    assert "Rank 1 has ended" in run(read)[0]
