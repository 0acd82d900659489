"""`to_jax` with a sharding gives one global array for each leaf, in one process or several."""

import json
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import distinput as di

# JAX fixes its devices when it starts, so each program runs in processes of its own.
PRELUDE = """
import json, pickle, sys
import jax, numpy as np, pytest
import distinput as di

rank, world, port, given = pickle.load(sys.stdin.buffer)
jax.config.update("jax_num_cpu_devices", 4 // world)
if world > 1:
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, world, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
by_rows = jax.NamedSharding(mesh, jax.P("data"))
whole = jax.jit(lambda tree: tree, out_shardings=jax.NamedSharding(mesh, jax.P()))

def read(source):
    steps = []
    for value, mask, count in di.to_jax(source, by_rows):
        assert value.sharding == mask.sharding == by_rows
        value, mask = map(np.asarray, whole((value, mask)))
        steps.append([len(value), value[mask].tolist(), count])
    return steps
"""


def run_in_processes(program, *given):
    """What `program` leaves in `result`, in a JAX process for each of `given`."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-c", f"{PRELUDE}\n{program}\nprint(json.dumps(result))"]
    options = {"env": os.environ | {"JAX_PLATFORMS": "cpu"}, "cwd": Path(__file__).parents[1]}
    processes = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) for _ in given
    ]
    try:
        for rank, process in enumerate(processes):
            with process.stdin:
                pickle.dump((rank, len(given), port, given[rank]), process.stdin)
        assert [process.wait(120) for process in processes] == [0] * len(given)
        return [json.loads(process.stdout.read().splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.stdout.close()


@pytest.fixture
def sharding():
    return jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:1]), "data"), jax.P("data"))


def test_one_process_shards_whole_steps(strategies):
    program = """
axes = "data", "model"
grid = jax.NamedSharding(jax.sharding.Mesh(mesh.devices.reshape(2, 2), axes), jax.P(*axes))
rows = {"x": np.ones((3, 6)), "y": np.arange(3), "ids": di.Ragged(np.arange(5), np.array([0, 1, 3, 5]))}
((value, mask, count),) = di.to_jax([di.PerReplica([rows] * 3, 9)], grid)
assert value["x"].sharding == grid and value["x"].addressable_shards[0].data.shape == (5, 3)
assert value["y"].addressable_shards[0].data.shape == (5,) and mask.tolist() == [True] * 9 + [False]
assert value["ids"].values.is_fully_replicated and value["ids"].lengths.tolist() == [1, 2, 2] * 3 + [2]
result = [read(dist) for dist in given]
"""
    strategy, dataset = strategies(2, 2), di.Dataset.range(13).batch(6)
    dists = [strategy.distribute_dataset(dataset, remainder=each) for each in ("pad", "partial", "drop")]
    ((padded, partial, dropped),) = run_in_processes(program, dists)
    assert dropped == [[8, [0, 1, 2, 3, 4, 5], 6], [8, [6, 7, 8, 9, 10, 11], 6]]
    assert padded == [*dropped, [8, [12], 1]]
    assert partial == [*dropped, [4, [12], 1]]


def test_two_processes_each_give_their_own_stream(strategies):
    program = """
padded, partial, uneven = (stream.steps() for stream in given)
result = [read(padded), read(partial), read(padded)]
with pytest.raises(di.DataError, match="padded_shapes"):
    read(uneven)
with pytest.raises(TypeError, match="steps"):
    read([di.PerReplica([np.arange(4)])])
"""
    strategy, dataset = strategies(2, 2), di.Dataset.range(17).batch(8)
    dists = [strategy.distribute_dataset(dataset, remainder=each) for each in ("pad", "partial")]
    dists.append(strategy.distribute_dataset(di.Dataset.range(8).map(np.arange).padded_batch(8)))
    first, second = run_in_processes(program, *([dist.replica(k) for dist in dists] for k in range(2)))
    full = [[8, list(range(8)), 8], [8, list(range(8, 16)), 8]]
    assert first == second == [[*full, [rows, [16], 1]] for rows in (8, 4, 8)]


def test_a_step_keeps_its_structure_and_is_a_copy(sharding):
    def part(*names):
        return {"name": np.array(names, object), "nested": (np.full((len(names), 2), 7, np.int32),)}

    parts = [part("a", "b"), part("c"), part()]
    ((value, mask, count),) = di.to_jax([di.PerReplica(parts, np.int64(3))], sharding)
    parts[0]["nested"][0][:] = 0
    assert list(value) == ["name", "nested"] and value["name"].tolist() == ["a", "b", "c"]
    assert value["nested"][0].tolist() == [[7, 7]] * 3
    assert mask.tolist() == [True] * 3 and type(count) is int and count == 3


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([np.ones((2, 3)), np.ones((2, 4))], "padded_shapes"),
        ([np.int64(1), np.int64(2)], r"has shape \(\)"),
        ([np.array([1]), np.array([2**40])], "jax_enable_x64"),
    ],
)
def test_values_that_make_no_global_array_are_refused(sharding, values, cause):
    with pytest.raises(di.DataError, match=cause):
        list(di.to_jax([di.PerReplica(values)], sharding))


def test_global_arrays_resume_from_the_last_step_taken(strategies, sharding):
    dist = strategies(2, 2).distribute_dataset(di.Dataset.range(40).batch(4))
    steps = di.to_jax(dist, sharding)
    assert next(iter(steps)).value.tolist() == [0, 1, 2, 3]
    steps.load_state_dict(steps.state_dict())
    assert np.concatenate([step.value for step in steps]).tolist() == list(range(4, 40))


def test_ragged_is_a_pytree():
    (ragged,) = di.to_jax(di.Dataset.range(4).map(np.arange).ragged_batch(4))
    doubled, lengths = jax.jit(lambda rows: (di.Ragged(rows.values * 2, rows.offsets), rows.lengths))(ragged)
    assert [row.tolist() for row in doubled] == [[], [0], [0, 2], [0, 2, 4]]
    assert lengths.tolist() == [0, 1, 2, 3]
