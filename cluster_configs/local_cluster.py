"""Bring up a Ray head and input nodes on this machine with `ray start`, and tear them down.

    eval "$(python cluster_configs/local_cluster.py up --nodes 2)"
    python train.py
    eval "$(python cluster_configs/local_cluster.py down)"

The cluster listens on loopback only, needs its token, and contacts nobody.
"""

import argparse
import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import ray  # noqa: F401 - puts the psutil that it bundles on the path

# isort: split
import psutil

# `ray start`, less two things that no flag turns off: connecting to a public address to learn the node's
# own, and the dashboard's process, which probes cloud metadata addresses.
RAY_START = """
from ray._private import ray_constants, services
from ray._private.node import Node
from ray.scripts.scripts import start
ray_constants.ENABLE_RAY_CLUSTER = True  # Allows more nodes than the head.
services.node_ip_address_from_perspective = lambda address=None: "127.0.0.1"
Node.start_api_server = Node.start_ray_client_server = lambda *args, **kwargs: None
start()
"""
ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's other processes then take 127.0.0.1, too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
}
FREE_PORTS = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
START_TIMEOUT = 120


def up(folder: Path, nodes: int, cpus: int, store_megabytes: int) -> None:
    try:
        folder.mkdir(mode=0o700)
    except FileExistsError:
        sys.exit(f"{folder} exists. Run `down` first, or choose another --folder.")
    (folder / "pids").touch()
    (folder / "token").write_text(secrets.token_hex(32))
    sizes = [f"--num-cpus={cpus}", f"--object-store-memory={store_megabytes << 20}"]
    try:
        head = start_node(folder, 0, {}, ["--head", "--port=0", *sizes])
        address = await_node(folder, 0, head)
        flags = [f"--address={address}", "--num-gpus=0", *sizes]
        started = {index: start_node(folder, index, {"input": cpus}, flags) for index in range(1, nodes + 1)}
        for index, node in started.items():
            await_node(folder, index, node)
    except BaseException:
        tear_down(folder)
        raise
    print(f"export RAY_ADDRESS={address} RAY_AUTH_TOKEN_PATH={shlex.quote(str(folder / 'token'))}")
    print("export RAY_AUTH_MODE=token; unset RAY_AUTH_TOKEN")  # Older Rays have tokens off by default.


def start_node(
    folder: Path, index: int, resources: dict[str, int], flags: list[str]
) -> subprocess.Popen[bytes]:
    environment = {**os.environ, **ENVIRONMENT, "RAY_AUTH_TOKEN_PATH": str(folder / "token")}
    for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_REDIS_ADDRESS"):
        environment.pop(name, None)
    # Ray describes a TPU by asking a cloud metadata address.
    flags = [*flags, f"--resources={json.dumps({**resources, 'TPU': 0})}", f"--temp-dir={folder}/{index}"]
    with open(folder / f"{index}.log", "wb") as log:
        node = subprocess.Popen(
            [sys.executable, "-c", RAY_START, "--block", *FREE_PORTS, *flags],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            start_new_session=True,
        )
    with open(folder / "pids", "a") as pids:
        print(node.pid, file=pids)
    return node


def await_node(folder: Path, index: int, node: subprocess.Popen[bytes]) -> str:
    """Wait until the node writes down the head's address, which is the last step of its start."""
    note = folder / str(index) / "ray_current_cluster"
    deadline = time.monotonic() + START_TIMEOUT
    while not (note.exists() and (address := note.read_text())):
        if node.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"Node {index} did not start:\n{(folder / f'{index}.log').read_text()}")
        time.sleep(0.05)
    return address


def down(folder: Path) -> None:
    if not (folder / "pids").exists() or folder.stat().st_uid != os.getuid():
        sys.exit(f"{folder} holds no cluster of yours.")
    tear_down(folder)
    print("unset RAY_ADDRESS RAY_AUTH_TOKEN_PATH RAY_AUTH_MODE")


def tear_down(folder: Path) -> None:
    processes = []
    for index, pid in enumerate((folder / "pids").read_text().split()):
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            node = psutil.Process(int(pid))
            if f"--temp-dir={folder}/{index}" in node.cmdline():  # The id may be another process's by now.
                processes += [node, *node.children(recursive=True)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=3)
    shutil.rmtree(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["up", "down"])
    parser.add_argument("--nodes", type=int, default=2, help="input nodes beside the head (default: 2)")
    parser.add_argument("--cpus", type=int, default=2, help="CPU and `input` slots a node (default: 2)")
    parser.add_argument("--store-mb", type=int, default=1024, help="object store a node (default: 1024)")
    default_folder = Path(f"/tmp/distinput-{os.getuid()}")
    parser.add_argument("--folder", type=Path, default=default_folder, help="a short, new path for its files")
    args = parser.parse_args()
    if args.nodes < 0 or args.cpus < 1:
        parser.error("--nodes must be at least 0, and --cpus at least 1")
    if args.action == "up":
        up(args.folder.resolve(), args.nodes, args.cpus, args.store_mb)
    else:
        down(args.folder.resolve())


if __name__ == "__main__":
    main()
