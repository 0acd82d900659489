"""Calling a function in a fresh process, so that no measurement inherits another's threads or memory."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.settings import ROOT

FAILED = "failed"

_TIMEOUT_SECONDS = 900
_LOG_TAIL = 3000


def isolated(fn: Callable[..., Any], *arguments: Any, python: str | None = None) -> Any:
    """`fn(*arguments)`, or `FAILED` once the end of the process's output has been printed."""
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+", errors="replace") as log:
        call, result = Path(folder, "call"), Path(folder, "result")
        call.write_bytes(pickle.dumps((fn, arguments)))
        command = [python or sys.executable, "-m", __name__, str(call), str(result)]
        try:
            subprocess.run(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log, timeout=_TIMEOUT_SECONDS
            )
        except subprocess.TimeoutExpired as error:
            print(error, file=log)
        if result.exists():
            return pickle.loads(result.read_bytes())
        log.seek(0)
        print(f"{fn.__name__}{arguments} failed:\n{log.read()[-_LOG_TAIL:]}", file=sys.stderr)
        return FAILED


if __name__ == "__main__":
    function, given = pickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[2]).write_bytes(pickle.dumps(function(*given)))
