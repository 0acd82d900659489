"""The keeper: the process under which the embedded Ray runs.

So Ray's settings hold whatever the driver has imported, it outlives the thread that started it, and
somebody is left to tidy up after a killed driver.
"""

import ctypes
import gc
import importlib
import logging
import os
import shutil
import signal
import sys
import time
from contextlib import suppress

from distinput.runtime.cluster import fork_server, ray_private

_PR_SET_CHILD_SUBREAPER = 36
_ACTOR_MODULES = ("distinput.runtime.strategy", *ray_private.LATE_IMPORTS)


def keep(
    driver_pid: int, folder: str, ip: str, head: str, modules: list[str], for_imports: list[str]
) -> None:
    """Run a Ray node until the driver ends it or dies, then remove every trace.

    Its workers start with `modules` imported. The variables `for_imports` are not passed on to them.
    """
    signal.signal(signal.SIGUSR2, lambda *_: sys.exit())
    # Job schedulers warn every process with SIGTERM, and Ray ends a driver whose node has gone, before
    # it could save. The daemons inherit the mask; the handler is for threads that imports have started.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    gc.disable()  # Collections slow the import of Ray, and free nothing.
    report = os.dup(1)
    os.dup2(2, 1)
    os.environ.update(stand_ins := ray_private.stand_in_environment())
    importlib.import_module("ray")  # once, for the fork server too
    server = os.path.join(folder, "fork")
    if sys.platform == "linux":  # Elsewhere, system libraries do not survive a fork.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans stay ours to find.
        fork_server.start(server, [*_ACTOR_MODULES, *modules], report)
    try:
        for name in [*for_imports, *stand_ins]:
            del os.environ[name]
        launcher = [sys.executable, "-PS", os.path.join(os.path.dirname(__file__), "launcher.py"), server]
        os.write(report, f"{ray_private.start_node(folder, ip, head, launcher)}\n".encode())
        gc.enable()
        while os.getppid() == driver_pid:  # Not a pipe: a fork of the driver would hold that open.
            time.sleep(0.2)
            os.waitpid(-1, os.WNOHANG)  # Reap the orphans that have ended.
    except Exception:
        logging.exception("The embedded Ray failed.")
    finally:
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        _kill_descendants()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


def _kill_descendants() -> None:
    psutil = importlib.import_module("psutil")  # Ray has put the one that it bundles on the path.
    while survivors := psutil.Process().children(recursive=True):
        for process in survivors:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(survivors, timeout=0.1)
