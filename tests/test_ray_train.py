"""`get_stream` in real Ray Train runs."""

import importlib.util
import itertools
import json
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import namespaces
import pytest
import ray

import distinput as di

pytest.importorskip("ray.train")
from ray.train.collective import barrier
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from distinput.ray_train import get_stream

# Ray's workers cannot import this module.
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

ROWS = 200
EXAMPLE = Path(__file__).parents[1] / "examples" / "torch_ddp.py"
QUICK_TRAIN = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}


class QuickTrainer(DataParallelTrainer):
    """It has no torch process group, and no cleaner, which would wait for a dashboard at the end."""

    def _create_default_callbacks(self):
        return [each for each in super()._create_default_callbacks() if "Cleaner" not in type(each).__name__]

    def fit(self):
        with mock.patch.dict(os.environ, QUICK_TRAIN):
            return super().fit()


def fit(loop, world_size, folder):
    """The ranks share all CPU slots among them."""
    cpus = int(ray.cluster_resources()["CPU"] / world_size * 1000) / 1000
    QuickTrainer(
        loop,
        scaling_config=ray.train.ScalingConfig(
            num_workers=world_size, resources_per_worker={"CPU": cpus if cpus < 1 else int(cpus)}
        ),
        run_config=ray.train.RunConfig(name="run", storage_path=str(folder)),
    ).fit()


def rank():
    return ray.train.get_context().get_world_rank()


def record(folder, name, value):
    (folder / f"{name}-{rank()}.json").write_text(json.dumps(value))


def recorded(folder, name):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}-*.json"))]


def ids_in(batches):
    return [row for batch in batches for row in batch.tolist()]


def input_actors():
    return {
        name
        for each in ray.util.list_named_actors(all_namespaces=True)
        if "distinput" in (name := each["name"])
    }


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("no way to pickle this")
        self.lock = threading.Lock()


def refuse():
    raise Unpicklable


def failure_of(*arguments, **options):
    try:
        get_stream(*arguments, **options)
    except Exception as error:
        kind = di.CheckpointError if isinstance(error, di.CheckpointError) else type(error)
        return f"{kind.__name__}: {error}"


def read_with_the_loader(folder):
    """In a process group like the one that `TorchTrainer` makes, but with no store on the network."""
    from torch import distributed

    from distinput.torch import DataLoader

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank())
    with DataLoader(range(7), 2, num_workers=1) as loader:
        batches = [batch.tolist() for batch in loader]
    distributed.destroy_process_group()
    return batches


@pytest.fixture(scope="module")
def run(ray_session, tmp_path_factory):
    """What two ranks recorded in one run, since a run is slow to start."""
    folder, others = tmp_path_factory.mktemp("run"), input_actors()
    dataset = di.Dataset.range(ROWS).batch(9)

    def make_dataset():
        with open(folder / "calls", "a") as calls:
            print(rank(), file=calls)
        return dataset

    def loop():
        training, validation = get_stream(make_dataset), get_stream(dataset, remainder="pad", count=sum)
        record(folder, "actors", sorted(input_actors() - others))
        record(folder, "training", [batch.tolist() for batch in training])
        record(folder, "validation", [[len(value), int(count)] for value, _, count in validation.steps()])
        failures = {
            "dataset": failure_of([1, 2]),
            "state": failure_of(dataset.take(2), training.state_dict()),
            "readers": failure_of(dataset, readers=3),
            "option": failure_of(dataset, num_workers=0),
            "unpicklable": failure_of(refuse),
        }
        record(folder, "failures", failures)
        record(folder, "readers", ids_in(get_stream(dataset, readers=2)))

        if importlib.util.find_spec("torch"):
            record(folder, "loader", read_with_the_loader(folder))

        late = get_stream(dataset)
        if rank() == 0:
            read, loop_thread = ids_in(late), threading.current_thread()
            threading.Thread(target=lambda: (loop_thread.join(), (folder / "returned").touch())).start()
        else:
            wait_until((folder / "returned").exists)
            read = ids_in(late)
        record(folder, "late", read)

    fit(loop, 2, folder)
    return folder, others


def test_ranks_share_each_batch(run):
    steps = zip(*recorded(run[0], "training"), strict=True)
    assert [first + second for first, second in steps] == [
        b.tolist() for b in di.Dataset.range(ROWS).batch(9)
    ]


def test_a_function_is_called_once_on_rank_zero(run):
    assert (run[0] / "calls").read_text() == "0\n"


def test_remainder_and_count_apply(run):
    expected = [[5, int(batch.sum())] for batch in di.Dataset.range(ROWS).batch(9)]
    assert recorded(run[0], "validation") == [expected, expected]


def test_calls_with_the_same_options_share_actors(run):
    assert len([name for name in recorded(run[0], "actors")[0] if "worker" in name]) == 2


def test_errors_reach_every_rank(run):
    first, second = recorded(run[0], "failures")
    assert first.pop("unpicklable") == "Unpicklable: no way to pickle this"
    assert second.pop("unpicklable") == "DistinputError: Unpicklable: no way to pickle this"
    assert first == second
    assert {cause: text.partition(":")[0] for cause, text in second.items()} == {
        "dataset": "TypeError",
        "state": "CheckpointError",
        "readers": "ValueError",
        "option": "ValueError",
    }


def test_readers_of_a_replica_get_the_same_rows(run):
    assert recorded(run[0], "readers") == [list(range(ROWS))] * 2


def test_a_rank_reads_on_after_rank_zero_has_returned(run):
    assert sorted(itertools.chain(*recorded(run[0], "late"))) == list(range(ROWS))


def test_the_loader_uses_the_jobs_ray(run):
    pytest.importorskip("torch")
    assert recorded(run[0], "loader") == [[[0, 1], [4, 5]], [[2, 3], [6]]]


def test_no_actor_outlives_the_run(run):
    folder, others = run
    assert recorded(folder, "actors")[0]
    wait_until(lambda: input_actors() <= others)


def test_a_killed_run_comes_back_with_another_world_size(ray_session, tmp_path):
    pytest.importorskip("torch")
    for number, rows in enumerate([range(120), range(120, 130), range(130, ROWS)]):
        (tmp_path / f"{number}.txt").write_text("".join(f"{row}\n" for row in rows))
    dataset = di.Dataset.from_text(str(tmp_path / "*.txt")).map(int).shuffle(16).batch(12)
    others = input_actors()

    def loop():
        if checkpoint := ray.train.get_checkpoint():
            state = json.loads(Path(checkpoint.path, "input.json").read_text())
            return record(tmp_path, "after", ids_in(di.to_torch(get_stream(dataset, state))))
        batches = di.to_torch(get_stream(dataset), prefetch=4)
        iterator = iter(batches)
        record(tmp_path, "before", ids_in(itertools.islice(iterator, 5)))
        (folder := tmp_path / f"checkpoint-{rank()}").mkdir()
        (folder / "input.json").write_text(json.dumps(batches.state_dict()))
        ray.train.report({}, ray.train.Checkpoint.from_directory(folder) if rank() == 1 else None)
        ray.train.get_all_reported_checkpoints()  # Waits until the checkpoint is on record.
        next(iterator)
        barrier()
        if rank() == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        threading.Event().wait()

    with pytest.raises(ray.train.WorkerGroupError):
        fit(loop, 3, tmp_path)
    wait_until(lambda: input_actors() <= others)
    fit(loop, 2, tmp_path)
    before, after = recorded(tmp_path, "before"), recorded(tmp_path, "after")
    assert (len(before), len(after)) == (3, 2) and all(before + after)
    assert sorted(itertools.chain(*before, *after)) == list(range(ROWS))


def test_the_example_runs_and_resumes(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("sklearn")
    if reason := namespaces.skip_reason():
        pytest.skip(f"torch's TCP store listens on every interface, so this needs a namespace: {reason}")

    def losses(*arguments):
        printed = machine.python(EXAMPLE, f"--storage={tmp_path}", *arguments, timeout=250)
        assert "'rows': 324.0" in printed
        return {int(epoch): float(loss) for epoch, loss in re.findall(r"epoch (\d): loss ([\d.]+)", printed)}

    with namespaces.Machine(QUICK_TRAIN) as machine:
        first, second = losses("--epochs=2"), losses("--epochs=4", "--ranks=1")
    assert (list(first), list(second)) == ([0, 1], [2, 3])
    assert first[0] > first[1] > second[3]
