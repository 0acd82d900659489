import subprocess
import sys

# In a process of its own, because pytest-timeout has this one's timer.
SIGNALLED = """
import signal
from distinput.locks import Lock

def interrupt(*_):
    global armed
    if armed:
        armed = False
        raise KeyboardInterrupt

def spin(lock):
    global armed
    armed = True
    while True:
        with lock:
            pass

armed = False
signal.signal(signal.SIGALRM, interrupt)
signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
locks = [Lock() for _ in range(1000)]
for lock in locks:
    try:
        spin(lock)
    except KeyboardInterrupt:
        pass
signal.setitimer(signal.ITIMER_REAL, 0)
print(sum(lock.locked() for lock in locks))
"""


def test_real_signals_leave_no_lock_held():
    assert subprocess.check_output([sys.executable, "-c", SIGNALLED], text=True) == "0\n"
