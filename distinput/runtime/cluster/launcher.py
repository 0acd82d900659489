"""What the embedded Ray runs in place of a worker's command: `launcher.py SOCKET COMMAND...`.

It has the fork server make the worker, and runs the command itself if that declines or is not there.
It is run as a script, and must start quickly, so it imports nothing of distinput's.
"""

import marshal
import os
import signal
import socket
import sys


def _ask(path: str, command: list[str]) -> bool:
    try:
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(path)
            socket.send_fds(server, [b"."], [0, 1, 2])
            server.sendall(marshal.dumps((command, dict(os.environ))))
            return bool(server.recv(1))
    except OSError:
        return False


if __name__ == "__main__" and not _ask(sys.argv[1], sys.argv[2:]):
    # User code must be able to `terminate()` its children, so actors do not keep the keeper's mask.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    os.execvp(sys.argv[2], sys.argv[2:])
