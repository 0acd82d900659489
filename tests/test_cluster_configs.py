import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import jsonschema
import namespaces
import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

CONFIGS = Path(__file__).parent.parent / "cluster_configs"
LOCAL_CLUSTER = CONFIGS / "local_cluster.py"


def load(name):
    return yaml.safe_load((CONFIGS / name).read_text())


def fields(required, optional=None):
    properties = required | (optional or {})
    return {
        "type": "object",
        "required": [*required],
        "properties": properties,
        "additionalProperties": False,
    }


def list_of(items):
    return {"type": "array", "items": items, "minItems": 1}


# The part of KubeRay's ray.io/v1 types that the job uses. Any other field is refused, so a typo fails.
TEXT, COUNT = {"type": "string"}, {"type": "integer", "minimum": 0}
TEXTS = {"type": "object", "additionalProperties": TEXT}
CONTAINER = fields(
    {"name": TEXT, "image": TEXT}, {"resources": fields({"limits": TEXTS}, {"requests": TEXTS})}
)
GROUP = {"rayStartParams": TEXTS, "template": fields({"spec": fields({"containers": list_of(CONTAINER)})})}
WORKERS = fields(GROUP | {"groupName": TEXT, "minReplicas": COUNT, "maxReplicas": COUNT}, {"replicas": COUNT})
CLUSTER = fields(
    {"headGroupSpec": fields(GROUP), "workerGroupSpecs": list_of(WORKERS)},
    {"rayVersion": TEXT, "authOptions": fields({"mode": {"enum": ["disabled", "token"]}})},
)
RAY_JOB = fields(
    {
        "apiVersion": {"const": "ray.io/v1"},
        "kind": {"const": "RayJob"},
        "metadata": fields({"name": TEXT}),
        "spec": fields(
            {"entrypoint": TEXT, "rayClusterSpec": CLUSTER}, {"shutdownAfterJobFinishes": {"type": "boolean"}}
        ),
    }
)


@pytest.mark.parametrize("name", ["on_premises.yaml", "aws.yaml"])
def test_ray_up_files_fit_rays_schema(name):
    config = prepare_config(load(name))
    validate_config(config)
    assert config["auth_mode"] == "token"
    with pytest.raises(jsonschema.ValidationError):
        validate_config(config | {"setup_comands": []})


def test_aws_input_nodes_have_no_gpu():
    node_types = load("aws.yaml")["available_node_types"].values()
    assert sorted(sorted(node["resources"]) for node in node_types) == [
        ["CPU"],
        ["CPU", "GPU"],
        ["CPU", "input"],
    ]


@pytest.mark.parametrize(("gpu_query", "slots"), [("true", 0), ("false", 12)])
def test_on_premises_machines_without_a_gpu_are_input_nodes(gpu_query, slots):
    (command,) = load("on_premises.yaml")["worker_start_ray_commands"]
    stand_ins = f'nvidia-smi() {{ {gpu_query}; }}; nproc() {{ echo 12; }}; ray() {{ echo "${{3#*=}}"; }}; '
    assert json.loads(subprocess.check_output(["bash", "-c", stand_ins + command])) == {"input": slots}


def test_the_kuberay_job_fits_its_schema():
    job = load("kuberay_job.yaml")
    jsonschema.validate(job, RAY_JOB)
    _, input_group = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    (resources,) = shlex.split(input_group["rayStartParams"]["resources"])
    assert json.loads(resources) == {"input": 16}


@pytest.mark.parametrize("name", ["on_premises.yaml", "aws.yaml", "Dockerfile"])
def test_distinput_is_installed_from_the_checkout(name):
    installed = " ".join(re.findall(r"pip install (.*)", (CONFIGS / name).read_text())).split()
    (ours,) = [word for word in installed if "distinput" in word]
    assert ours.startswith(("~/", "/"))


DRIVER = """
import psutil, ray
from distinput.runtime.cluster import embedded

embedded.acquire()
assert len(ray.nodes()) == 3 and ray.cluster_resources()["input"] == 2
node = ray.remote(resources={"input": 1})(lambda: ray.get_runtime_context().get_node_id())
assert ray.get(node.remote()) != ray.get_runtime_context().get_node_id()
assert embedded.address().token
assert {c.laddr.ip for c in psutil.net_connections()} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
"""
SESSION = """
sleep 300 & bystander=$!
eval "$("$0" "$1" up --nodes 2 --cpus 1 --store-mb 100 --folder "$2")"
"$0" -c "$3"
eval "$("$0" "$1" down --folder "$2")"
kill -0 $bystander
test -z "$RAY_ADDRESS"
"""


def test_the_local_cluster_is_private_and_comes_down_alone():
    if reason := namespaces.skip_reason():
        pytest.skip(reason)
    with tempfile.TemporaryDirectory(dir="/tmp") as home, namespaces.network(1, {"HOME": home}) as (machine,):
        machine.run("ip", "route", "add", "default", "via", "192.0.2.254")
        machine.run("sh", "-ec", SESSION, sys.executable, LOCAL_CLUSTER, f"{home}/c", DRIVER)
        others = "import psutil; print(*(p.name() for p in psutil.process_iter() if p != psutil.Process()))"
        assert machine.python(others).split() == ["sh", "cat", "sleep"]
        assert machine.traffic().sent == 0
        assert not os.listdir(home)


@pytest.mark.parametrize(("action", "message"), [("up", "exists"), ("down", "holds no cluster")])
def test_the_local_script_leaves_a_strange_folder_alone(tmp_path, action, message):
    (tmp_path / "notes").touch()
    command = [sys.executable, LOCAL_CLUSTER, action, "--folder", tmp_path]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode and message in refused.stderr
    assert os.listdir(tmp_path) == ["notes"]
