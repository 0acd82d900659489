"""Every use of Ray's private API, so that a new Ray has one file to be checked against.

Ray is imported late, so that the driver and the keeper load it side by side.
"""

import importlib
import logging
import os
import secrets
import shlex
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from itertools import dropwhile
from pathlib import Path
from typing import Any

EMBEDDED_SESSION = "session_di_"  # how the name of a Ray that distinput started begins
LATE_IMPORTS = ("ray._common.pydantic_compat", "pyarrow")  # that a worker makes at its first call
_IDLE_COMMAND = """sh -c 'trap "" TERM; cat'"""  # A shell may drop the keeper's mask.


def start_node(folder: str, ip: str, head: str, launcher: list[str]) -> str:
    """Start only the parts of a Ray node that actors need. Returns the address of its head.

    With no `head` to join, it is the head. `launcher` is put before each worker's command.
    """
    from ray._private import log_monitor, ray_constants, services
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig

    core = _core()

    class LeanNode(Node):
        def start_api_server(self, **_: Any) -> None:
            """Even with no dashboard, Ray would start a process that probes cloud metadata addresses."""
            # Whoever asks for the dashboard, as Ray Train does, would wait 40 s for an address to appear.
            key, namespace = ray_constants.DASHBOARD_ADDRESS, ray_constants.KV_NAMESPACE_DASHBOARD
            self.get_gcs_client().internal_kv_put(key.encode(), b"", True, namespace)

        def start_log_monitor(self) -> None:
            """In a thread, which saves a process's start and memory."""
            source = self._node_ip_address, self.get_logs_dir_path(), self.get_gcs_client()
            monitor = log_monitor.LogMonitor(*source, log_monitor.is_proc_alive, gcs_address=self.gcs_address)
            threading.Thread(target=monitor.run, daemon=True).start()

        def start_ray_processes(self) -> None:
            # The raylet waits to learn the ports of the dashboard's agent; -1 says that there are none.
            for port in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
                core.persist_port(self._session_dir, self._node_id, getattr(core, f"{port}_PORT_NAME"), -1)
            super().start_ray_processes()
            # Ray's own wait looks only once a second.
            while self._node_id not in [node.hex() for node in self.get_gcs_client().get_all_node_info()]:
                if self.dead_processes():
                    errors = (log.read_text() for log in Path(self.get_logs_dir_path()).glob("*.err"))
                    raise RuntimeError("".join(errors))
                time.sleep(0.02)

    sys.modules["ray.dashboard.optional_deps"] = None  # type: ignore[assignment]  # Slow, and of no use here.
    agent_socket = socket.create_server((ip, 0))
    start_process: Callable[..., Any] = services.start_ray_process

    def start_with_flags(command: list[str], *args: Any, **kwargs: Any) -> Any:
        given = dict(word.partition("=")[::2] for word in command)
        if "--python_worker_command" not in given:  # It is not the raylet.
            return start_process(command, *args, **kwargs)
        flags = {
            "--python_worker_command": f"{shlex.join(launcher)} {given['--python_worker_command']}",
            # The raylet insists on both agents, and ends with them.
            "--dashboard_agent_command": _IDLE_COMMAND,
            "--runtime_env_agent_command": _IDLE_COMMAND,
            # At four times this many workers, Ray prints a warning; actors that ask for no CPU get there.
            "--maximum_startup_concurrency": 256,
            "--num_prestart_python_workers": 0,  # A fork is quick, and an idle worker takes memory.
        }
        kept = [word for word in command if word.partition("=")[0] not in flags]
        raylet = start_process(
            [*kept, *(f"{flag}={value}" for flag, value in flags.items())], *args, **kwargs
        )
        agent = agent_socket, shlex.split(given["--runtime_env_agent_command"]), raylet.process.pid
        threading.Thread(target=_start_agent_when_called, args=agent, daemon=True).start()
        return raylet

    vars(services)["start_ray_process"] = start_with_flags
    config: dict[str, Any] = {
        "enable_metrics_collection": False,
        "task_events_report_interval_ms": 0,
        "timeout_ms_task_wait_for_death_info": 100,  # Calls to a dead actor are retried anyway.
        # Or a process that joined is ended a minute after this Ray, whatever it is doing by then.
        "gcs_rpc_server_reconnect_timeout_s": 365 * 24 * 3600,
    }
    as_head = {"session_name": EMBEDDED_SESSION + secrets.token_hex(4), "_system_config": config}
    role: dict[str, Any] = {"gcs_address": head} if head else as_head
    parameters = RayParams(
        node_ip_address=ip,
        temp_dir=folder,
        no_monitor=True,
        runtime_env_agent_port=agent_socket.getsockname()[1],
        resources={"TPU": 0},  # Ray describes a TPU by asking a cloud metadata address.
        resource_isolation_config=ResourceIsolationConfig(),
        **role,
    )
    return LeanNode(parameters, head=not head, shutdown_at_exit=False).gcs_address


def _start_agent_when_called(listener: socket.socket, command: list[str], raylet_pid: int) -> None:
    """Only an actor with a `runtime_env` needs the agent. The raylet calls again until that answers."""
    with listener:
        listener.accept()[0].close()
    # Unless it watches its input for the end, it would quit on finding that its parent is not the raylet.
    watch = {"RAY_RAYLET_PID": str(raylet_pid), "RAY_enable_pipe_based_agent_to_parent_health_check": "1"}
    subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | watch).wait()


def stand_in_environment() -> dict[str, str]:
    """For a process that workers are forked from: Ray 2.56 reads these when it is imported.

    The job's id means none yet, and the raylet ends with this process.
    """
    return {"RAY_JOB_ID": "ffffffff", "RAY_RAYLET_PID": str(os.getpid())}


def worker_script(command: list[str]) -> list[str]:
    """The script and arguments that a worker's command comes to, or none if it has a `runtime_env`."""
    if any(word.startswith("--serialized-runtime-env-context") for word in command):
        return []
    words = dropwhile(lambda word: not word.endswith("default_worker.py"), command)
    return [word for word in words if not word.startswith("--language")]


def connect(undo: ExitStack, gcs: str, ip: str | None, import_path: list[str], **options: Any) -> None:
    """Call `ray.init`, without its messages and with this process's signal handler left as it was.

    Given the `ip` of this machine's node, it looks for no outward address, and shares code by
    `import_path` and not by upload.
    """
    import ray
    from ray._private import ray_constants, state
    from ray._private.worker import global_worker

    with ExitStack() as restore:
        if ip:
            local = {"ENABLE_RAY_CLUSTER": False, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}
            override(restore, vars(ray_constants), local)
            # Workers put each entry at the front of their path in turn.
            options["job_config"] = ray.job_config.JobConfig(_py_driver_sys_path=import_path[::-1])
            options["_node_ip_address"] = ip
            # Ray reports an uncaught exception to its head before printing it. If that has ended with
            # another rank, Ray would wait a minute, and then end this process with no traceback.
            override(undo, vars(state.state), {"add_worker": lambda *_: None})
        override(restore, vars(ray._private.utils), {"set_sigterm_handler": lambda handler: None})
        override(restore, vars(ray_constants), {"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True})
        override(restore, os.environ, {"PYTHONBREAKPOINT": None})
        logger = logging.getLogger("ray")
        restore.callback(logger.setLevel, logger.level)
        undo.callback(lambda: global_worker.node is node and ray.shutdown())
        try:
            ray.init(gcs, logging_level=logging.ERROR, **options)
        finally:
            node = global_worker.node  # The user may later put a connection of their own in its place.


def node_ips(gcs: str) -> set[str]:
    """Of a Ray that this process has not joined yet."""
    return {node.node_manager_address for node in _core().GcsClient(address=gcs).get_all_node_info().values()}


def preferring(node: str) -> Any:
    """The scheduling strategy for `node`, or for any other if that is full or gone."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)


def call_in(actor: Any, fn: Callable[..., Any], *arguments: Any) -> Any:
    """A reference to the result of `fn(instance, *arguments)` in the actor's process."""
    return actor.__ray_call__.remote(fn, *arguments)


def session_name() -> str:
    return _node().session_name


def session_folder() -> str:
    """Where this machine's node keeps its files."""
    return _node().get_session_dir_path()


def token() -> str | None:
    return _token_loader().get_raw_token() or None


def reload_settings() -> None:
    """Ray reads its settings and its token from the environment once, and then remembers them."""
    _core().Config.initialize("")
    _token_loader().reset_cache()


def override(undo: ExitStack, settings: MutableMapping[str, Any], values: dict[str, Any]) -> None:
    """Change `settings` until `undo` closes. `None` stands for an absent entry."""

    def assign(name: str, value: Any) -> None:
        if value is None:
            settings.pop(name, None)
        else:
            settings[name] = value

    for name, value in values.items():
        undo.callback(assign, name, settings.get(name))
        assign(name, value)


def _core() -> Any:
    """Ray's compiled module, whose type stubs leave out what is needed here."""
    return importlib.import_module("ray._raylet")


def _node() -> Any:
    return importlib.import_module("ray._private.worker").global_worker.node


def _token_loader() -> Any:
    return _core().AuthenticationTokenLoader.instance()
