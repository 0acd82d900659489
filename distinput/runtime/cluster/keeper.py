"""The keeper: the process under which the embedded Ray runs.

So Ray's settings hold whatever the driver has imported, it outlives the thread that started it, and
somebody is left to tidy up after a killed driver.
"""

import ctypes
import importlib
import logging
import os
import secrets
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"
_MAX_PRESTARTED_WORKERS = 8
_PR_SET_CHILD_SUBREAPER = 36
_UNBLOCK_AND_EXEC = (
    "import os, signal, sys; signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM]); "
    "os.execvp(sys.argv[1], sys.argv[1:])"
)


def ray_core() -> Any:
    """Ray's compiled module, whose type stubs leave out what is needed here."""
    return importlib.import_module("ray._raylet")


def keep(folder: str, driver_pid: str) -> None:
    """Run a Ray node until the driver ends it or dies, then remove every trace."""
    signal.signal(signal.SIGUSR2, lambda *_: sys.exit())
    # Job schedulers warn every process with SIGTERM, and Ray ends a driver whose node has gone, before
    # it could save. The daemons inherit the mask; the handler is for threads that imports have started.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans stay ours to find.
    report = os.dup(1)
    os.dup2(2, 1)
    try:
        os.write(report, f"{_start_node(folder)}\n".encode())
        while os.getppid() == int(driver_pid):  # Not a pipe: a fork of the driver would hold that open.
            time.sleep(0.2)
            os.waitpid(-1, os.WNOHANG)  # Reap the orphans that have ended.
    except Exception:
        logging.exception("The embedded Ray failed.")
    finally:
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        _kill_descendants()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


def _start_node(folder: str) -> str:
    """Start only the parts of a Ray head that actors need, and return its address."""
    from ray._private import services
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig

    core = ray_core()

    class LeanNode(Node):
        def start_api_server(self, **_: Any) -> None:
            # Even with the dashboard off, this would start a process that probes cloud metadata addresses.
            # The raylet waits to learn the ports of the dashboard's agent; -1 says that there are none.
            for port in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
                core.persist_port(self._session_dir, self._node_id, getattr(core, f"{port}_PORT_NAME"), -1)

        def start_ray_processes(self) -> None:
            super().start_ray_processes()
            while not self.get_gcs_client().get_all_node_info():  # Ray's own wait looks only once a second.
                if self.dead_processes():
                    errors = (log.read_text() for log in Path(self.get_logs_dir_path()).glob("*.err"))
                    raise RuntimeError("".join(errors))
                time.sleep(0.02)

    sys.modules["ray.dashboard.optional_deps"] = None  # type: ignore[assignment]  # Slow, and of no use here.
    raylet_flags = {
        # The raylet insists on one, and ends with it. This idles; a shell may drop the mask.
        "--dashboard_agent_command": """sh -c 'trap "" TERM; cat'""",
        # At four times this many workers, Ray prints a warning; actors that ask for no CPU soon get there.
        "--maximum_startup_concurrency": 256,
        "--num_prestart_python_workers": min(os.cpu_count() or 1, _MAX_PRESTARTED_WORKERS),
    }
    start_process: Callable[..., Any] = services.start_ray_process

    def start_with_flags(command: list[str], *args: Any, **kwargs: Any) -> Any:
        for flag, value in raylet_flags.items():
            command = [f"{flag}={value}" if word.startswith(f"{flag}=") else word for word in command]
        # User code must be able to `terminate()` its children, so actors do not keep the mask.
        flag = "--python_worker_command="
        unblock = shlex.join([sys.executable, "-PS", "-c", _UNBLOCK_AND_EXEC])
        command = [word.replace(flag, f"{flag}{unblock} ", 1) for word in command]
        return start_process(command, *args, **kwargs)

    vars(services)["start_ray_process"] = start_with_flags
    config: dict[str, Any] = {
        "enable_metrics_collection": False,
        "task_events_report_interval_ms": 0,
        "timeout_ms_task_wait_for_death_info": 100,  # Calls to a dead actor are retried anyway.
        # Or a process that joined is ended a minute after this Ray, whatever it is doing by then.
        "gcs_rpc_server_reconnect_timeout_s": 365 * 24 * 3600,
    }
    parameters = RayParams(
        node_ip_address=LOOPBACK,
        temp_dir=folder,
        session_name=f"session_{secrets.token_hex(4)}",
        no_monitor=True,
        resources={"TPU": 0},  # Ray describes a TPU by asking a cloud metadata address.
        resource_isolation_config=ResourceIsolationConfig(),
        _system_config=config,
    )
    return LeanNode(parameters, head=True, shutdown_at_exit=False).gcs_address


def _kill_descendants() -> None:
    importlib.import_module("ray")  # Puts the psutil that it bundles on the path.
    psutil = importlib.import_module("psutil")
    while survivors := psutil.Process().children(recursive=True):
        for process in survivors:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(survivors, timeout=0.1)
