"""Three `ray start` nodes, each with a network of its own: where the bytes go, and what a lost node does.

The tests run this file on the head as their driver script, naming one of the functions in its first half.
"""

import hashlib
import itertools
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import namespaces
import numpy as np
import pytest
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from support import frozen, inside

import distinput as di
from distinput import nest
from distinput.runtime.cluster import embedded

ROWS, ROW_BYTES, BATCH = 1021, 32 << 10, 32
EPOCH_BYTES = ROWS * ROW_BYTES
CHATTER = EPOCH_BYTES // 8  # Heartbeats, calls and references.
ON_TRAINER = {"resources": {"trainer": 0.01}}
ON_FEEDER = {"resources": {"input": 0.01}}
ON_EITHER = {"resources": {"either": 0.01}}


def make_dataset(first=0):
    def load(row):
        return {"id": row, "pixels": np.full(ROW_BYTES, row % 251, np.uint8)}

    return di.Dataset.range(first, first + ROWS).shuffle(seed=0).map(load).batch(BATCH)


def ids_in(batch):
    assert batch["pixels"].shape == (len(batch["id"]), ROW_BYTES)
    assert (batch["pixels"] == (batch["id"] % 251)[:, None]).all()
    return batch["id"].tolist()


def read_ids(stream):
    return [ids_in(batch) for batch in stream]


def assert_whole_epoch(steps, first=0):
    """`steps` has, for each step, each replica's ids."""
    expected = di.Dataset.range(first, first + ROWS).shuffle(seed=0).batch(BATCH)
    assert [list(itertools.chain(*step)) for step in steps] == [batch.tolist() for batch in expected]


def node_with(resource):
    [node] = [node["NodeID"] for node in ray.nodes() if resource in node["Resources"]]
    return node


def read_on_driver():
    with di.Strategy(2, worker_options=ON_FEEDER, timeout=60) as strategy:
        dist = strategy.distribute_dataset(make_dataset())
        assert_whole_epoch([list(map(ids_in, step.values)) for step in dist])


def read_streams(workers):
    options = {"beside": None, "apart": ON_FEEDER}[workers]
    with di.Strategy(2, worker_options=options, replica_options=ON_TRAINER, timeout=60) as strategy:
        dist = strategy.distribute_dataset(make_dataset())
        assert_whole_epoch(zip(*strategy.run(read_ids, args=(dist,)).values, strict=True))


def run_steps(workers):
    options = {"beside": None, "apart": ON_FEEDER}[workers]
    with di.Strategy(2, worker_options=options, replica_options=ON_TRAINER, timeout=60) as strategy:
        steps = list(strategy.distribute_dataset(make_dataset()))
        ids = [strategy.run(ids_in, args=(step,)).values for step in steps]
        assert_whole_epoch(ids)
        assert tuple(map(ids_in, steps[0].values)) == ids[0]
        last = steps[-1]
        del steps  # Closing fetches the values of the steps that are still held.
    assert tuple(map(ids_in, last.values)) == ids[-1]


def hold_every_cpu():
    options = {"num_cpus": 1, "scheduling_strategy": "SPREAD"}
    with di.Strategy(3, replica_options=options, timeout=60) as strategy:
        assert len(set(strategy.run(lambda: ray.get_runtime_context().get_node_id()).values)) == 3
        assert ray.cluster_resources()["CPU"] == 3
        dist = strategy.distribute_dataset(make_dataset())
        assert_whole_epoch(zip(*strategy.run(read_ids, args=(dist,)).values, strict=True))


def share_cluster(first, meeting_place):
    """Pauses in mid-epoch until the other job has got there too."""
    with di.Strategy(2, 1, worker_options=ON_FEEDER, buffer_bytes=1 << 20, timeout=60) as strategy:
        steps = iter(strategy.distribute_dataset(make_dataset(int(first))))
        seen = list(itertools.islice(steps, 5))
        with open(meeting_place, "w" if int(first) else "r"):  # Opening a pipe waits for its other end.
            seen.extend(steps)
        assert_whole_epoch([list(map(ids_in, step.values)) for step in seen], int(first))


def digest(batch):
    return hashlib.sha256(batch["id"].tobytes() + batch["pixels"].tobytes()).hexdigest()


def start_stream(stream):
    di.get_replica_context().state["batches"] = iter(stream)


def digest_stream(steps):
    return list(map(digest, itertools.islice(di.get_replica_context().state["batches"], steps)))


def lose_feeder(folder):
    """One dataset is read on the driver, one in `run` a step at a time, and one through streams.

    The node is lost while a mix is being read too, by another strategy.
    """
    embedded.acquire()
    prefer_feeder = {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_with("input"), soft=True)}
    options = {"worker_options": prefer_feeder, "replica_options": ON_TRAINER, "buffer_bytes": 2 << 20}
    dataset = make_dataset().unbatch().filter(lambda row: row["id"] % 7 > 0).shuffle(50, seed=1).batch(BATCH)
    with di.Strategy(2, timeout=60, **options) as strategy:
        dists = [strategy.distribute_dataset(dataset) for _ in range(3)]

        def read_epoch(interrupt):
            for dist in dists:
                dist.set_epoch(0)
            on_driver, in_run = iter(dists[0]), iter(dists[1])
            strategy.run(start_stream, args=(dists[2],))

            def read(steps):
                return (
                    [list(map(digest, step.values)) for step in itertools.islice(on_driver, steps)],
                    [strategy.run(digest, args=(step,)).values for step in itertools.islice(in_run, steps)],
                    strategy.run(digest_stream, args=(steps,)).values,
                )

            return read(5), interrupt(), read(None)

        unbroken = read_epoch(lambda: None)
        assert len(unbroken[2][0]) > 20
        assert read_epoch(lambda: read_mix(folder, "wait")) == unbroken


def make_mix(folder):
    def tokenize(line):
        return np.frombuffer(line.encode(), np.uint8).astype(np.int32)

    sources = {
        name: di.Dataset.from_text(f"{folder}/{name}-*").shuffle(300, seed=1) for name in ("web", "code")
    }
    mix = di.Dataset.sample_from_datasets(sources, {"web": 3, "code": 1}, seed=2)
    return mix.filter(lambda line: line[0] != "0").map(tokenize).pack(512).batch(8)


def hashes(batches):
    return [hashlib.sha256(frozen(batch).encode()).hexdigest() for batch in batches]


def read_mix(folder, then):
    """Workers on the trainers' node and on the input node share the work. Prints the bytes delivered."""
    embedded.acquire()
    with di.Strategy(
        2, 4, worker_options=ON_EITHER, replica_options=ON_TRAINER, buffer_bytes=1 << 20, timeout=90
    ) as strategy:
        nodes = {
            inside(strategy, "worker", n, lambda _: ray.get_runtime_context().get_node_id()) for n in range(4)
        }
        assert nodes == {node_with("trainer"), node_with("input")}
        strategy.run(start_stream, args=(strategy.distribute_dataset(make_mix(folder)),))
        batches = list(make_mix(folder))

        def read(steps):
            return hashes(itertools.islice(di.get_replica_context().state["batches"], steps))

        first = strategy.run(read, args=(20,)).values
        if then == "wait":
            input("mid-epoch\n")
        rest = strategy.run(read, args=(len(batches) - 20,)).values
    for replica, rows in enumerate([slice(0, 4), slice(4, 8)]):
        expected = hashes(
            nest.map_leaves(lambda leaf, rows=rows: leaf[rows], batch) for batch in batches[:-1]
        )
        assert [*first[replica], *rest[replica]][:-1] == expected
    Path(folder, "delivered").write_text(
        str(sum(leaf.nbytes for batch in batches for leaf in nest.leaves(batch)))
    )


def train_elastically(folder):
    """Ray Train has a rank on each node with a seat, and goes on with one when the other node is lost."""
    from test_ray_train import QuickTrainer

    from distinput.ray_train import get_stream

    def loop():
        context, checkpoint = ray.train.get_context(), ray.train.get_checkpoint()
        state = checkpoint and json.loads(Path(checkpoint.path, "input.json").read_text())
        stream = get_stream(make_dataset, state, buffer_bytes=2 << 20)
        batches = iter(stream)
        ids = read_ids(itertools.islice(batches, None if state else 20))
        Path(folder, f"{context.get_world_rank()}-of-{context.get_world_size()}").write_text(json.dumps(ids))
        if not state:
            (saved := Path(folder, f"saved-{context.get_world_rank()}")).mkdir()
            (saved / "input.json").write_text(json.dumps(stream.state_dict()))
            ray.train.report({}, ray.train.Checkpoint.from_directory(saved))
            ray.train.get_all_reported_checkpoints()  # Waits until the checkpoint is on record.
            print("mid-epoch")
            threading.Event().wait()

    embedded.acquire()
    # Ray Train first tries the old world size again, for this long.
    os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = "5"
    scaling = ray.train.ScalingConfig(num_workers=(1, 2), resources_per_worker={"CPU": 1, "seat": 1})
    run = ray.train.RunConfig(storage_path=folder, failure_config=ray.train.FailureConfig(max_failures=3))
    QuickTrainer(loop, scaling_config=scaling, run_config=run).fit()


class Cluster(NamedTuple):
    head: namespaces.Machine
    trainer: namespaces.Machine
    feeder: namespaces.Machine

    def drive(self, script, *arguments):
        """Run a driver script, and return the traffic of each node meanwhile."""
        before = [node.traffic() for node in self]
        self.head.python(Path(__file__), script.__name__, *arguments)
        return [namespaces.Traffic(*np.subtract(n.traffic(), b)) for n, b in zip(self, before, strict=True)]

    def drive_and_kill(self, victim, script, *arguments):
        """Kill `victim` when the script says "mid-epoch". Returns its bytes so far, and the later output."""
        command = [sys.executable, __file__, script.__name__, *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        before, driver = victim.traffic(), self.head.start(*command, **pipes)
        early = "".join(itertools.takewhile(lambda line: "mid-epoch" not in line, driver.stdout))
        crossed = sum(victim.traffic()) - sum(before)
        victim.kill()
        late = driver.communicate("\n", timeout=200)[0]
        assert driver.returncode == 0, early + late
        return crossed, late


@pytest.fixture(scope="module")
def cluster():
    if reason := namespaces.skip_reason():
        pytest.skip(reason)
    with namespaces.cluster(
        [{"seat": 1}, {"seat": 1, "trainer": 1, "either": 1}, {"input": 1, "either": 1}]
    ) as nodes:
        yield Cluster(*nodes)


def assert_crossed_once(size):
    assert EPOCH_BYTES < size < EPOCH_BYTES + CHATTER


def test_driver_reads_from_an_input_node_over_a_slow_link(cluster):
    with cluster.feeder.throttled(megabits=100):
        head, trainer, feeder = cluster.drive(read_on_driver)
    assert_crossed_once(feeder.sent)
    assert_crossed_once(head.received)
    assert sum(trainer) < CHATTER


@pytest.mark.parametrize("script", [read_streams, run_steps])
def test_by_default_no_batch_crosses_the_network(cluster, script):
    assert max(map(sum, cluster.drive(script, "beside"))) < CHATTER


@pytest.mark.parametrize("script", [read_streams, run_steps])
def test_batches_from_an_input_node_cross_once_and_avoid_the_driver(cluster, script):
    head, trainer, feeder = cluster.drive(script, "apart")
    assert_crossed_once(feeder.sent)
    assert_crossed_once(trainer.received)
    assert sum(head) < CHATTER


def test_replicas_that_hold_every_cpu_are_fed_on_their_own_nodes(cluster):
    assert max(map(sum, cluster.drive(hold_every_cpu))) < CHATTER


def test_two_jobs_share_the_cluster(cluster, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(cluster.drive, share_cluster, str(first), str(pipe)) for first in (0, ROWS)]
    assert all(job.result()[0].received > EPOCH_BYTES for job in jobs)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("corpus"), np.random.default_rng(0)
    for name, lines in {"web-0": 1500, "web-1": 400, "web-2": 1100, "code-0": 700, "code-1": 300}.items():
        (folder / name).write_text(
            "".join(f"{rng.bytes(rng.integers(1, 1000)).hex()}\n" for _ in range(lines))
        )
    return folder


def test_a_shuffled_filtered_packed_mix_equals_one_process(cluster, corpus):
    head, _, feeder = cluster.drive(read_mix, str(corpus), "go on")
    crossed, delivered = sum(feeder), int((corpus / "delivered").read_text())
    print(f"{crossed} bytes crossed between nodes, and {delivered} were delivered.")
    assert crossed < 1.5 * delivered
    assert sum(head) < delivered / 4


# These come last, since each takes a node away.


def test_losing_the_input_node_changes_nothing(cluster, corpus):
    crossed, printed = cluster.drive_and_kill(cluster.feeder, lose_feeder, str(corpus))
    assert crossed > EPOCH_BYTES
    assert "worker 0 died" in printed and "worker 1 died" in printed


def test_ray_train_goes_on_with_fewer_ranks_when_a_node_is_lost(cluster, tmp_path):
    pytest.importorskip("ray.train")
    crossed, _ = cluster.drive_and_kill(cluster.trainer, train_elastically, str(tmp_path))
    first, second, alone = (json.loads((tmp_path / f).read_text()) for f in ("0-of-2", "1-of-2", "0-of-1"))
    assert_whole_epoch([*zip(first, second, strict=True), *zip(alone)])
    assert crossed < CHATTER


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
