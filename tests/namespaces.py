"""Stand-ins for separate machines: Linux namespaces with no route out, and a Ray cluster across them.

    with namespaces.cluster([{}, {"trainer": 1}, {"input": 1}]) as (head, trainer, feeder):
        print(head.python(script))

Nothing here touches the host's network, and everything dies with the process that made it.
"""

import functools
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil

_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_SET_UP = "mount -t tmpfs shm /dev/shm && ip link set lo up"
_RAY_ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "GLOO_SOCKET_IFNAME": "eth0",
    # A node counts as dead after three missed checks.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "1000",
    "RAY_health_check_failure_threshold": "3",
}


@functools.cache
def skip_reason() -> str | None:
    """Why namespaces cannot be made here, or `None` if they can."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "tc") if not shutil.which(tool)]:
        return f"making network namespaces needs {', '.join(missing)}"
    script = f"{_SET_UP} && ip link add name br0 type bridge && ip link add type veth"
    trial = subprocess.run([*_UNSHARE, "sh", "-c", script], capture_output=True, text=True)
    return f"may not make network namespaces: {trial.stderr.strip()}" if trial.returncode else None


class Traffic(NamedTuple):
    received: int
    sent: int


class Machine:
    """Its own network, processes and /dev/shm. Other files are the host's."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        self.environment = {**inherited, **(environment or {})}
        self.ip = ""
        # The shell is the machine's first process: when it ends, the kernel kills all the others.
        command = [*_UNSHARE, "sh", "-c", f"{_SET_UP} && echo ready && cat; exit"]
        self._unshare = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        assert self._unshare.stdout and self._unshare.stdout.readline(), skip_reason()
        (self._init,) = psutil.Process(self._unshare.pid).children()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self, *command: str | Path, **options: Any) -> subprocess.Popen[str]:
        """Start `command` on this machine. `options` go to `Popen`."""
        enter = ["nsenter", f"--target={self._init.pid}", "--net", "--pid", "--mount"]
        in_folder = ["env", f"--chdir={os.getcwd()}"]
        return subprocess.Popen([*enter, *in_folder, *command], env=self.environment, text=True, **options)

    def run(self, *command: str | Path, timeout: float = 240) -> str:
        """Run `command` to its end, and return what it printed. A failure shows all of its output."""
        # Files, not pipes, which a daemon that the command leaves behind would hold open.
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            process = self.start(*command, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
            try:
                process.wait(timeout)
            except subprocess.TimeoutExpired:
                for child in psutil.Process(process.pid).children():
                    child.kill()
                process.wait()
            out.seek(0)
            err.seek(0)
            printed = out.read()
            assert not process.returncode, f"{command} failed or timed out:\n{printed}\n{err.read()}"
        return printed

    def python(self, script: str | Path, *args: str, timeout: float = 240) -> str:
        """Run a Python file, or source text."""
        program = [script] if isinstance(script, Path) else ["-c", script]
        return self.run(sys.executable, *program, *args, timeout=timeout)

    def traffic(self) -> Traffic:
        """The bytes that have crossed this machine's outward interface."""
        lines = Path(f"/proc/{self._init.pid}/net/dev").read_text().splitlines()
        (counters,) = [line.split(":")[1].split() for line in lines if line.strip().startswith("eth0:")]
        return Traffic(received=int(counters[0]), sent=int(counters[8]))

    @contextmanager
    def throttled(self, megabits: int) -> Iterator[None]:
        """Limit what this machine sends to `megabits` a second."""
        self.run(*f"tc qdisc add dev eth0 root tbf rate {megabits}mbit burst 256k latency 200ms".split())
        try:
            yield
        finally:
            self.run(*["tc", "qdisc", "del", "dev", "eth0", "root"])

    def kill(self) -> None:
        """SIGKILL everything on this machine, and wait until it is gone."""
        if self._unshare.returncode is None:
            self._init.kill()
            self._unshare.communicate()

    def plug_into(self, switch: Machine, number: int) -> None:
        self.ip = f"192.0.2.{number}"  # A range that is reserved for examples.
        port = f"port{number}"
        cable = f"ip link add name {port} type veth peer name eth0 netns {self._init.pid}"
        # With the host's view of process ids, which is how `ip` finds this machine.
        subprocess.run(["nsenter", f"--target={switch._init.pid}", "--net", *cable.split()], check=True)
        switch.run("sh", "-ec", f"ip link set {port} master br0; ip link set {port} up")
        no_ipv6_chatter = "ip link set eth0 addrgenmode none || true"
        self.run("sh", "-ec", f"{no_ipv6_chatter}; ip addr add {self.ip}/24 dev eth0; ip link set eth0 up")


@contextmanager
def network(size: int, environment: Mapping[str, str] | None = None) -> Iterator[list[Machine]]:
    """Machines on one bridge, which has a namespace of its own and leads nowhere else."""
    with ExitStack() as stack:
        switch = stack.enter_context(Machine())
        switch.run("sh", "-ec", "ip link add name br0 type bridge; ip link set br0 up")
        machines = [stack.enter_context(Machine(environment)) for _ in range(size)]
        for number, machine in enumerate(machines, start=1):
            machine.plug_into(switch, number)
        yield machines


@contextmanager
def cluster(
    resources: Sequence[Mapping[str, float]] = ({}, {}, {}), num_cpus: int = 1, store_bytes: int = 512 << 20
) -> Iterator[list[Machine]]:
    """A `ray start` node for each entry of `resources`, head first. Each has `RAY_ADDRESS` and the token."""
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ns", dir="/tmp")))
        (home / "ray_bootstrap_config.yaml").write_text(
            "provider: {type: local}"
        )  # Or Ray probes for a cloud.
        environment = {**_RAY_ENVIRONMENT, "HOME": str(home), "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        nodes = stack.enter_context(network(len(resources), environment))
        address = f"{nodes[0].ip}:6379"

        def start_node(index: int) -> None:
            role = [f"--address={address}"] if index else ["--head", "--include-dashboard=false"]
            nodes[index].run(
                *(sys.executable, "-m", "ray.scripts.scripts", "start", *role),
                f"--node-ip-address={nodes[index].ip}",
                f"--temp-dir={home / str(index)}",
                f"--num-cpus={num_cpus}",
                f"--object-store-memory={store_bytes}",
                f"--resources={json.dumps({'TPU': 0, **resources[index]})}",  # A TPU, too, sets off a probe.
            )
            nodes[index].environment["RAY_ADDRESS"] = address

        start_node(0)
        with ThreadPoolExecutor() as pool:
            list(pool.map(start_node, range(1, len(nodes))))
        yield nodes
