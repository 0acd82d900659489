"""This process's connection to Ray, and the private Ray that distinput starts when there is none.

Ray is imported late, so that the driver and the `keeper` load it side by side.
"""

import atexit
import importlib
import ipaddress
import os
import secrets
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distinput.errors import DistinputError, StallError
from distinput.locks import Lock
from distinput.runtime.cluster import ray_private
from distinput.runtime.cluster.keeper import keep

LOOPBACK = "127.0.0.1"
_NODE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or Ray finds its address by connecting to a public one.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_agent_manager_retry_interval_ms": "100",  # The runtime_env agent starts when it is first called.
}
# Ray sets this in an actor, which is too late for the libraries that the fork server has loaded.
_IMPORT_ENVIRONMENT = {"OMP_NUM_THREADS": "1"}
_MAX_TEMP_ROOT_LENGTH = 40  # Ray's socket paths must fit in 103 bytes.
_PRINT_DELAY = 0.3  # Seconds in which Ray forwards an actor's output.
_STOP_TIMEOUT = 10.0


@dataclass(frozen=True)
class Address:
    """What another process needs to join a Ray. It holds the token, so keep it out of logs and files."""

    gcs: str
    session: str
    namespace: str
    token: str | None = field(repr=False)

    @property
    def is_embedded(self) -> bool:
        return self.session.startswith(ray_private.EMBEDDED_SESSION)

    @property
    def is_confined(self) -> bool:
        """Whether it listens on loopback only. Ray gives any other by its outward address."""
        return is_loopback(_host(self.gcs))


_lock = Lock()
_holders = 0
_teardown = ExitStack()  # Undoes what this module did; empty under a Ray that the user connected.


def acquire(timeout: float = 600.0, ip: str = LOOPBACK, modules: Sequence[str] = ()) -> None:
    """Use the running Ray, or the cluster in `RAY_ADDRESS`, or else start a private one at `ip`.

    The actors of a private one share one import of `modules`.
    """
    global _holders
    with _lock:
        if not is_connected():
            with _new_connection() as undo:
                cluster = os.environ.get("RAY_ADDRESS") or "local"
                if cluster == "local":
                    _start_embedded(undo, timeout, ip, modules)
                else:
                    _connect(undo, cluster, timeout)
        _holders += 1


def release() -> None:
    """Let go of Ray. The last holder undoes whatever `acquire` did."""
    global _holders
    with _lock:
        _holders = max(_holders - 1, 0)
        if not _holders:
            _teardown.close()


def address() -> Address:
    """The address of the Ray that this process is connected to."""
    if not is_connected():
        raise DistinputError("This process is not connected to Ray; the strategy may be closed.")
    import ray

    context = ray.get_runtime_context()
    return Address(context.gcs_address, ray_private.session_name(), context.namespace, ray_private.token())


def join(
    address: Address,
    timeout: float = 600.0,
    ip: str | None = None,
    starts_node: bool = False,
    modules: Sequence[str] = (),
) -> None:
    """Connect this process to the Ray at `address` until it exits, unless it is connected already.

    In an embedded Ray that spans machines, `ip` is this machine's, and one process there starts its node.
    """
    global _holders
    import ray

    def is_elsewhere() -> bool:
        return is_connected() and ray_private.session_name() != address.session

    with _lock:
        if is_elsewhere() and not _answers(ray.get_runtime_context().gcs_address, timeout):
            _teardown.close()  # A pool's process outlives one strategy, and serves the next.
        if is_elsewhere():
            raise DistinputError(f"This process is connected to another Ray than the one at {address.gcs}.")
        if not is_connected():
            with _new_connection() as undo:
                if ip and starts_node:
                    _start_embedded(undo, timeout, ip, modules, address)
                else:
                    _use_token(undo, address.token)
                    _connect(undo, address.gcs, timeout, ip, namespace=address.namespace)
            _holders += 1


def has_ended(address: Address, timeout: float) -> bool:
    """Whether it was embedded or of this machine alone, and is gone. A cluster's head may come back."""
    return (address.is_embedded or address.is_confined) and not _answers(address.gcs, timeout)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_connected() -> bool:
    return "ray" in sys.modules and importlib.import_module("ray").is_initialized()


@contextmanager
def _new_connection() -> Iterator[ExitStack]:
    """Collect the steps that undo a connection, and take them at once if making it fails."""
    _teardown.close()  # Something is left only if the user called `ray.shutdown()` on our connection.
    with ExitStack() as undo:
        yield undo
        _teardown.push(undo.pop_all())


def _start_embedded(
    undo: ExitStack, timeout: float, ip: str, modules: Sequence[str], head: Address | None = None
) -> None:
    """Start a node, of `head` or else of a new Ray, and connect to it."""
    root = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    fits = len(os.fsencode(os.path.abspath(root))) <= _MAX_TEMP_ROOT_LENGTH and os.path.isdir(root)
    folder = Path(tempfile.mkdtemp(prefix="distinput-", dir=root if fits else "/tmp")).absolute()
    undo.callback(shutil.rmtree, folder, ignore_errors=True)

    token = head.token if head else secrets.token_hex(32)
    environment = {**os.environ, **_NODE_ENVIRONMENT, **_token_environment(token)}
    for name in ("RAY_ADDRESS", "RAY_REDIS_ADDRESS"):
        environment.pop(name, None)
    for_imports = [name for name in _IMPORT_ENVIRONMENT if name not in environment]
    arguments = os.getpid(), str(folder), ip, head.gcs if head else "", list(modules), for_imports
    program = f"import sys; sys.path[:] = sys.argv[1:]; from {keep.__module__} import keep; keep{arguments!a}"
    log = undo.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
    keeper = subprocess.Popen(
        [sys.executable, "-c", program, *_import_path()],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=log,
        env=_IMPORT_ENVIRONMENT | environment,
        start_new_session=True,  # Ctrl-C is for the driver, which may well go on afterwards.
    )
    undo.callback(_stop, keeper)
    _use_token(undo, token)

    assert keeper.stdout is not None
    with keeper.stdout as report, selectors.DefaultSelector() as selector:
        selector.register(report, selectors.EVENT_READ)
        if not selector.select(timeout):
            raise StallError(f"Waited {timeout:g} s for the embedded Ray to start.")
        gcs = report.readline().decode().strip()
    if not gcs:
        log.seek(0)
        raise DistinputError(f"The embedded Ray did not start:\n{log.read()}")
    _connect(undo, gcs, timeout, ip, namespace=head and head.namespace)
    undo.callback(_await_prints, folder)


def _stop(keeper: subprocess.Popen[bytes]) -> None:
    keeper.send_signal(signal.SIGUSR2)  # It ignores SIGTERM.
    with suppress(subprocess.TimeoutExpired):
        keeper.wait(_STOP_TIMEOUT)
    keeper.kill()  # Ray's daemons die with it.
    keeper.wait()


def _connect(undo: ExitStack, gcs: str, timeout: float, ip: str | None = None, **options: Any) -> None:
    if "://" not in gcs and ":" in gcs:
        if not _answers(gcs, timeout):  # Ray itself would retry for many minutes.
            raise DistinputError(f"No Ray answers at {gcs}; it may have shut down.")
        # The address alone does not tell: KubeRay gives a loopback one on the head of many nodes.
        if not ip and is_loopback(_host(gcs)) and ray_private.node_ips(gcs) == {LOOPBACK}:
            ip = LOOPBACK
    ray_private.connect(undo, gcs, ip, _import_path(), **options)


def _host(gcs: str) -> str:
    return gcs.rpartition(":")[0].strip("[]")


def _answers(gcs: str, timeout: float) -> bool:
    try:
        socket.create_connection((_host(gcs), int(gcs.rpartition(":")[2])), timeout).close()
    except OSError:
        return False
    return True


def _token_environment(token: str | None) -> dict[str, str]:
    return {"RAY_AUTH_MODE": "token" if token else "disabled", "RAY_AUTH_TOKEN": token or ""}


def _use_token(undo: ExitStack, token: str | None) -> None:
    undo.callback(_reload_settings)
    ray_private.override(undo, os.environ, _token_environment(token))
    _reload_settings()


def _reload_settings() -> None:
    if not is_connected():
        ray_private.reload_settings()


def _import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def _await_prints(folder: Path) -> None:
    """Let what an actor has only just printed reach the driver."""
    last_print = max((log.stat().st_mtime for log in folder.glob("session_latest/logs/worker-*")), default=0)
    time.sleep(min(max(last_print + _PRINT_DELAY - time.time(), 0), _PRINT_DELAY))


def _forget_in_forked_child() -> None:
    global _lock
    _lock = Lock()
    _teardown.pop_all()


os.register_at_fork(after_in_child=_forget_in_forked_child)
atexit.register(_teardown.close)
