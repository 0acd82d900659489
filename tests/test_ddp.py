"""Real DistributedDataParallel, in spawned processes that get their streams by plain pickle."""

import itertools
import multiprocessing
import os
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from datetime import timedelta

import numpy as np
import pytest
import ray

import distinput as di

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")

FILE_ROWS = (31, 2, 10)
ROWS, BATCH = sum(FILE_ROWS), 6
FEATURES = np.random.default_rng(0).normal(size=(ROWS, 4))
LABELS = np.arange(ROWS) % 3
STEPS_BEFORE_SAVE = 3


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3)).double()


def losses_of(model, batch):
    return torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"], reduction="none")


def descend(model, loss):
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1 * weight.grad


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


def join_group(rank, world_size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    # A file, because torch's TCP store listens on every interface.
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=120), world_size, rank
    )
    return ray.is_initialized()


def train(stream):
    """Two epochs. Returns the final weights, and each step's real ids, rows and global loss."""
    model, log = torch.nn.parallel.DistributedDataParallel(new_model()), []
    steps = di.to_torch(stream.steps())
    for _ in range(2):
        for batch, mask, count in steps:
            loss = losses_of(model, batch)[mask].sum() * torch.distributed.get_world_size() / count
            descend(model, loss)
            total = loss.detach().clone()
            torch.distributed.all_reduce(total)
            log.append(
                (batch["id"][mask].tolist(), len(mask), total.item() / torch.distributed.get_world_size())
            )
    return weights_of(model), log


def save_and_restore(stream, fresh, wrapped, stateful, folder):
    """The ids that follow a checkpoint: in the stream that saved it, and in a fresh one that loaded it."""
    saver, loader = (di.to_torch(each) if wrapped else each for each in (stream, fresh))
    batches = iter(saver)
    for _ in range(STEPS_BEFORE_SAVE):
        next(batches)
    dcp.save({"input": saver if stateful else saver.state_dict()}, checkpoint_id=folder)
    target = {"input": loader if stateful else loader.state_dict()}
    dcp.load(target, checkpoint_id=folder)
    if not stateful:
        loader.load_state_dict(target["input"])
    return [[batch["id"].tolist() for batch in rest] for rest in (batches, loader)]


def call(pickled):
    function, *arguments = pickle.loads(pickled)
    return function(*arguments)


class Ranks:
    """A process for each rank, and a strategy that feeds them."""

    def __init__(self, strategy, pools):
        self.strategy, self.pools = strategy, pools

    def run(self, function, *arguments):
        """Each rank gets its own stream of a distributed dataset, and its own number for `range`."""

        def share(rank, each):
            if isinstance(each, di.DistributedDataset):
                return each.replica(rank)
            return rank if each is range else each

        calls = [(function, *(share(rank, each) for each in arguments)) for rank in range(len(self.pools))]
        futures = [pool.submit(call, pickle.dumps(own)) for pool, own in zip(self.pools, calls, strict=True)]
        return [future.result(timeout=200) for future in futures]


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request, ray_session, tmp_path_factory):
    size = request.param
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(size)]
        ranks = Ranks(stack.enter_context(di.Strategy(size, timeout=60)), pools)
        had_joined_ray = ranks.run(join_group, range, size, tmp_path_factory.mktemp("group"))
        assert not any(had_joined_ray)
        yield ranks


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder, ids = tmp_path_factory.mktemp("uneven"), iter(range(ROWS))
    for number, rows in enumerate(FILE_ROWS):
        (folder / f"{number}.txt").write_text("".join(f"{row}\n" for row in itertools.islice(ids, rows)))
    features, labels = FEATURES, LABELS  # Captured, so that workers need not import this module and torch.
    rows = di.Dataset.from_text(folder).map(int).map(lambda i: {"id": i, "x": features[i], "y": labels[i]})
    return rows.shuffle(8, seed=0).batch(BATCH).with_options(auto_shard_policy=di.AutoShardPolicy.FILE)


@pytest.mark.parametrize("remainder", ["partial", "pad"])
def test_ddp_on_uneven_files_equals_one_process(ranks, dataset, remainder):
    with ranks.strategy.distribute_dataset(dataset, remainder=remainder) as dist:
        weights, logs = zip(*ranks.run(train, dist), strict=True)

    model, seen = new_model(), []
    for step in zip(*logs, strict=True):
        shares, _, losses = zip(*step, strict=True)
        ids = list(itertools.chain(*shares))
        loss = losses_of(model, {"x": torch.tensor(FEATURES[ids]), "y": torch.tensor(LABELS[ids])}).mean()
        np.testing.assert_allclose(losses, loss.item(), rtol=1e-12, equal_nan=False)
        descend(model, loss)
        seen += ids
    assert sorted(seen[:ROWS]) == sorted(seen[ROWS:]) == list(range(ROWS))
    for own in weights:
        np.testing.assert_allclose(own, weights_of(model), atol=1e-12, equal_nan=False)

    rows_when_dry = {rows for log in logs for ids, rows, _ in log if not ids}
    assert rows_when_dry == {BATCH // len(logs) if remainder == "pad" else 0}


@pytest.mark.parametrize("stateful", [True, False], ids=["stateful", "dict"])
@pytest.mark.parametrize("wrapped", [False, True], ids=["stream", "to_torch"])
def test_distributed_checkpoint_takes_the_state_as_it_is(ranks, dataset, wrapped, stateful, tmp_path):
    distribute = ranks.strategy.distribute_dataset
    with distribute(dataset) as dist, distribute(dataset) as fresh:
        rests = ranks.run(save_and_restore, dist, fresh, wrapped, stateful, tmp_path)
    assert all(restored == unbroken for unbroken, restored in rests)
    assert 0 < sum(len(ids) for unbroken, _ in rests for ids in unbroken) < ROWS
