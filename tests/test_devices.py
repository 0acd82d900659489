import pickle
from types import SimpleNamespace

import pytest

from distinput.tf_compat.devices import (
    DeviceSpec,
    InputWorkers,
    ReplicaDeviceMap,
    WorkerDeviceMap,
    device_positions,
)


@pytest.mark.parametrize(
    ("name", "spec", "long_form"),
    [
        ("/job:w/replica:0/task:2/device:CPU:0", DeviceSpec("w", 0, 2, "CPU", 0), None),
        ("/job:worker/task:0", DeviceSpec(job="worker", task=0), None),
        ("/device:XLA_GPU:3", DeviceSpec(device_type="XLA_GPU", device_index=3), None),
        ("/cpu:1", DeviceSpec(device_type="CPU", device_index=1), "/device:CPU:1"),
        ("GPU:0", DeviceSpec(device_type="gpu", device_index=0), "/device:GPU:0"),
        ("/task:1/gpu:*", DeviceSpec(task=1, device_type="GPU"), "/task:1/device:GPU:*"),
        ("", DeviceSpec(), None),
    ],
)
def test_names_parse_and_print(name, spec, long_form):
    assert {DeviceSpec.from_string(name), DeviceSpec.from_string(spec.to_string())} == {spec}
    assert spec.to_string() == (long_form or name)


@pytest.mark.parametrize("name", ["/cpu:x", "/task:-1", "/tsak:0", "/cpu:0/gpu:0", "/job:a/job:b", "/job:"])
def test_bad_names_are_refused(name):
    with pytest.raises(ValueError, match=name):
        DeviceSpec.from_string(name)


def test_devices_are_found_under_any_spelling():
    assert device_positions(["/cpu:1", "left", "/device:CPU:1"], "CPU:1") == [0, 2]
    assert device_positions(["/cpu:1", "left"], "left") == [1]


def test_input_workers_may_feed_unequal_counts():
    pairs = [("/job:worker/task:0", ["/gpu:0", "/gpu:1"]), ("/job:worker/task:1", ["/gpu:0"])]
    workers = pickle.loads(pickle.dumps(InputWorkers(pairs)))
    assert workers.num_workers == 2
    assert workers.worker_devices == ("/job:worker/task:0", "/job:worker/task:1")
    assert [workers.compute_devices_for_worker(i) for i in (0, 1)] == [("/gpu:0", "/gpu:1"), ("/gpu:0",)]
    with pytest.raises(ValueError, match="between 0 and 1"):
        workers.compute_devices_for_worker(-1)


@pytest.mark.parametrize(
    ("pairs", "error", "message"),
    [
        ([], ValueError, "must not be empty"),
        ([("/cpu:0", [])], ValueError, "must not be empty"),
        ([("/cpu:0", "/gpu:0")], TypeError, "list of device names"),
        ([("/cpu:0", [0])], TypeError, "must be a string"),
        ([("/cpu:0", ["/gpu:one"])], ValueError, "Cannot parse"),
        (["/cpu:0"], TypeError, "pairs"),
    ],
)
def test_input_workers_check_their_input(pairs, error, message):
    with pytest.raises(error, match=message):
        InputWorkers(pairs)


@pytest.mark.parametrize("make_map", [ReplicaDeviceMap, lambda devices: WorkerDeviceMap(devices, 2)])
def test_both_maps_have_one_entry_for_each_device(make_map):
    device_map = make_map(["/cpu:0", "/cpu:1"])
    assert device_map.all_devices == device_map.logical_to_actual_devices(0) == ("/cpu:0", "/cpu:1")
    assert (device_map.num_replicas_in_graph, device_map.num_logical_devices) == (2, 1)
    assert device_map.logical_device_from_values("xy") == 0
    assert device_map.select_for_device("xy", "/device:CPU:1") == "y"
    with pytest.raises(ValueError, match="not found"):
        device_map.select_for_device("xy", "/cpu:2")
    with pytest.raises(ValueError, match="3 values for 2 devices"):
        device_map.select_for_device("xyz", "/cpu:0")
    with pytest.raises(ValueError, match="logical_device_id"):
        device_map.logical_to_actual_devices(1)


def test_a_replica_map_is_indexed_by_replicas():
    device_map = ReplicaDeviceMap(["/gpu:0", "/gpu:1"])
    assert device_map.devices_by_replica == (("/gpu:0",), ("/gpu:1",))
    assert [device_map.replica_for_device(name) for name in ("/device:GPU:1", "/cpu:0")] == [1, None]
    assert [device_map.is_device_in_replica("/gpu:1", replica) for replica in (0, 1)] == [False, True]
    assert device_map.select_for_current_replica("xy", SimpleNamespace(replica_id=1)) == "y"
    with pytest.raises(ValueError, match="more than once"):
        ReplicaDeviceMap(["/gpu:0", "/device:GPU:0"]).replica_for_device("/gpu:0")


def test_a_worker_map_is_indexed_by_workers():
    device_map = WorkerDeviceMap(["a", "b"], num_replicas_per_worker=2)
    assert repr(device_map) == "WorkerDeviceMap(('a', 'b'), num_replicas_per_worker=2)"
    chosen = [device_map.select_for_current_replica("xy", SimpleNamespace(replica_id=i)) for i in range(4)]
    assert chosen == ["x", "x", "y", "y"]
    with pytest.raises(ValueError, match="between 0 and 3"):
        device_map.select_for_current_replica("xy", SimpleNamespace(replica_id=4))
    for lookup in (
        lambda: device_map.devices_by_replica,
        lambda: device_map.replica_for_device("a"),
        lambda: device_map.is_device_in_replica("a", 0),
    ):
        with pytest.raises(ValueError, match="not indexed by replicas"):
            lookup()
