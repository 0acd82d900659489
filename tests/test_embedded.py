"""Each test runs a driver script in a process of its own, since a process has only one Ray."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import namespaces
import psutil
import pytest
from support import eventually, is_alive

PRELUDE = """
import json, os, signal, sys, threading, time
import psutil, pytest, ray
from distinput.errors import DistinputError, StallError
from distinput.runtime.cluster import embedded

@ray.remote(num_cpus=0)
class Actor:
    def call(self, function):
        return function()

def in_actor(function):
    return ray.get(Actor.remote().call.remote(function))

def descendants():
    return psutil.Process().children(recursive=True)
"""


@pytest.fixture
def home():
    """The driver's home, temporary and working folder. Its path is short, for Ray's sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def environment(home):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return {**inherited, "HOME": str(home), "TMPDIR": str(home)}


@pytest.fixture
def driver(tmp_path):
    def command(source):
        (tmp_path / "driver.py").write_text(PRELUDE + textwrap.dedent(source))
        return [sys.executable, "-W", "error::FutureWarning", str(tmp_path / "driver.py")]

    return command


@pytest.fixture
def run(driver, home, environment):
    def run(source, **variables):
        options = {"env": environment | variables, "cwd": home, "timeout": 120}
        done = subprocess.run(driver(source), capture_output=True, text=True, **options)
        assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def machine(home):
    """A machine that seems to be online: it has a default route, through a gateway that is not there."""
    if reason := namespaces.skip_reason():
        pytest.skip(reason)
    with namespaces.network(1, {"HOME": str(home), "TMPDIR": str(home)}) as (machine,):
        machine.run("ip", "route", "add", "default", "via", "192.0.2.254")
        yield machine


def test_contacts_nobody(machine, driver, tmp_path):
    # Connecting a UDP socket, or asking a name server on loopback, puts no packet on the wire.
    trace = tmp_path / "trace"
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-e", calls, "-o", trace] if shutil.which("strace") else []
    command = driver("""
        embedded.acquire()
        assert in_actor(lambda: len(ray.get(ray.put(bytes(1 << 20))))) == 1 << 20
        time.sleep(2)  # Probes and reports start in the background.
        embedded.release()
    """)
    machine.run(*strace, *command)
    assert machine.traffic().sent == 0
    machine.python("import socket as s; s.socket(type=s.SOCK_DGRAM).sendto(b'', ('192.0.2.254', 9))")
    assert machine.traffic().sent > 0, "the counter would have shown it"
    if strace:
        addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
        assert {"127.0.0.1"} <= addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        assert "htons(53)" not in trace.read_text()


def test_listens_on_loopback_only_and_wants_its_token(run):
    run(
        """
        import dataclasses, pickle, subprocess
        embedded.acquire()
        actor = Actor.remote()
        actor_pid = ray.get(actor.call.remote(os.getpid))
        bound = {p.pid: {c.laddr.ip for c in p.net_connections()} for p in [psutil.Process(), *descendants()]}
        assert bound[actor_pid] and bound[os.getpid()]
        assert set().union(*bound.values()) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, bound

        address = embedded.address()
        assert len(address.token) == 64 and address.token not in repr(address)
        join = f"import pickle, sys, {embedded.__name__} as e; e.join(pickle.load(sys.stdin.buffer))"
        guess = pickle.dumps(dataclasses.replace(address, token="wrong"))
        refused = subprocess.run([sys.executable, "-c", join], input=guess, capture_output=True)
        assert b"AuthenticationError" in refused.stderr, refused.stderr
        """,
        RAY_AUTH_MODE="disabled",
    )


def test_is_quiet_and_gone_after_the_last_release(run, home):
    printed = run("""
        def handlers():
            status = open("/proc/self/status").read() if sys.platform == "linux" else "SigCgt: 0"
            caught = int(status.split("SigCgt:")[1].split()[0], 16)
            return [(signal.getsignal(n), caught >> (n - 1) & 1) for n in (signal.SIGINT, signal.SIGTERM)]

        before = dict(os.environ), handlers()
        starter = threading.Thread(target=embedded.acquire)
        starter.start()
        starter.join()
        first = embedded.address()
        embedded.acquire()
        embedded.release()
        assert embedded.address() == first and handlers() == before[1]
        crowd = [Actor.remote() for _ in range(9)]
        assert len(set(ray.get([actor.call.remote(os.getpid) for actor in crowd]))) == 9
        embedded.release()
        assert not ray.is_initialized() and not descendants() and not os.listdir()

        embedded.acquire()
        assert embedded.address().token != first.token and handlers() == before[1]
        in_actor(lambda: print("last words"))
        embedded.release()
        assert (dict(os.environ), handlers()) == before
    """)
    assert len(printed.splitlines()) == 1 and "last words" in printed
    assert not list(home.iterdir())


def test_actors_import_what_the_driver_can_and_nothing_is_shipped(run, tmp_path):
    for folder in ("first", "second"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "mine.py").write_text(f"def where(): return {folder!r}")
    run("""
        from ray._private.runtime_env import uv_runtime_env_hook
        uv_runtime_env_hook._get_uv_run_cmdline = lambda: ["uv", "run", "driver.py"]
        sys.path[:0] = [os.path.join(os.path.dirname(__file__), name) for name in ("first", "second")]
        import mine
        embedded.acquire()
        assert not ray.get_runtime_context().runtime_env
        assert in_actor(mine.where) == "first"
        actor = Actor.options(runtime_env={"env_vars": {"COLOUR": "red"}}).remote()
        assert ray.get(actor.call.remote(lambda: os.environ["COLOUR"])) == "red"
    """)


def test_another_process_joins_one_ray_after_another(run):
    run("""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        def ask(address):
            embedded.join(address)
            embedded.join(address)
            return ray.get(ray.get_actor("named").call.remote(os.getpid))

        if __name__ == "__main__":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                addresses = []
                for _ in range(2):
                    embedded.acquire()
                    addresses.append(embedded.address())
                    actor = Actor.options(name="named").remote()
                    assert pool.submit(ask, addresses[-1]).result() == ray.get(actor.call.remote(os.getpid))
                    if len(addresses) == 2:
                        with pytest.raises(DistinputError, match="another Ray"):
                            embedded.join(addresses[0])
                    embedded.release()
            with pytest.raises(DistinputError, match="No Ray answers"):
                embedded.join(addresses[0])
    """)


def test_a_killed_driver_leaves_nothing(driver, environment, home):
    command = driver("""
        import subprocess
        embedded.acquire()
        actor = Actor.remote()
        ray.get(actor.call.remote(lambda: subprocess.Popen(["sleep", "60"], start_new_session=True).pid))
        print(json.dumps([process.pid for process in descendants()]), flush=True)
        time.sleep(60)
    """)
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        processes = [psutil.Process(pid) for pid in json.loads(process.stdout.readline())]
        shared = {area.path for p in processes for area in p.memory_maps() if "/dev/shm/" in area.path}
        process.kill()

    assert len(processes) > 3
    eventually(lambda: not any(map(is_alive, processes)))
    assert not list(home.iterdir())
    assert shared and not any(map(os.path.exists, shared))


@pytest.mark.skipif(sys.platform != "linux", reason="Only there are actors forked.")
def test_forked_actors_are_like_new_processes_and_can_do_without_the_server(run):
    run("""
        from distinput.runtime.actors.placement import actor_options

        def look():
            was_imported = "wave" in sys.modules
            import numpy, random
            signals = signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.getsignal(signal.SIGCHLD)
            return was_imported, os.environ["OMP_NUM_THREADS"], numpy.random.rand(), random.random(), signals

        def look_at(**options):
            options = actor_options(options, ray.get_runtime_context().get_node_id())
            actor = Actor.options(**options | {"max_concurrency": 1}).remote()  # or each is a thread
            return ray.get(actor.call.remote(look))

        os.environ.pop("OMP_NUM_THREADS", None)
        os.environ["RAY_OVERRIDE_RESOURCES"] = json.dumps({"CPU": 2})
        embedded.acquire(modules=["wave", "numpy.random"])
        first, second, wide = look_at(), look_at(), look_at(num_cpus=2)
        assert first[:2] == second[:2] == (True, "1") and wide[:2] == (False, "2")
        assert first[2] != second[2] and first[3] != second[3]
        assert first[4] == wide[4] == ({signal.SIGINT}, signal.SIG_DFL)

        server = psutil.Process(in_actor(os.getppid))
        psutil.wait_procs(server.children())  # Ray would report their deaths.
        server.kill()
        assert look_at()[:2] == (False, "1")
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="Only there do Ray's daemons die with their parent.")
def test_actors_end_with_a_killed_keeper(driver, environment):
    command = driver("""
        embedded.acquire()
        actor = Actor.remote()
        ray.get(actor.call.remote(os.getpid))
        print(json.dumps([process.pid for process in descendants()]), flush=True)
        time.sleep(60)
    """)
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        processes = [psutil.Process(pid) for pid in json.loads(process.stdout.readline())]
        psutil.Process(process.pid).children()[0].kill()
        process.kill()
    eventually(lambda: not any(map(is_alive, processes)))


def test_a_failed_start_says_why_and_leaves_nothing(run):
    run("""
        with pytest.raises(StallError, match="embedded Ray"):
            embedded.acquire(timeout=0.01)
        os.environ["RAY_OVERRIDE_RESOURCES"] = json.dumps({"CPU": -1})
        with pytest.raises(DistinputError, match="(?s)did not start.*nonnegative"):
            embedded.acquire()
        with pytest.raises(DistinputError, match="not connected"):
            embedded.address()
        assert not descendants() and not os.listdir()
    """)


def test_the_users_own_ray_is_used_and_left_alone(machine, driver, home):
    # A plain `ray.init` listens outward, hence the namespace; this file keeps it from probing for a cloud.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    machine.run(
        *driver("""
        from subprocess import check_output
        embedded.acquire()
        embedded.release()
        ray.init(include_dashboard=False, num_cpus=1, _node_ip_address="192.0.2.1")
        embedded.acquire()
        own = embedded.address()
        embedded.release()
        assert in_actor(lambda: 7) == 7

        def session_of_another_driver(**variables):
            source = (
                "import distinput.runtime.cluster.embedded as e, ray; e.acquire();"
                "print(e.address().session);"
                "e.release(); assert not ray.is_initialized()"
            )
            return check_output([sys.executable, "-c", source], env=os.environ | variables).decode()

        assert session_of_another_driver(RAY_ADDRESS=own.gcs).strip() == own.session
        assert session_of_another_driver().strip() != own.session
        assert in_actor(lambda: 8) == 8
        """)
    )


def test_a_loopback_address_may_lead_to_a_cluster_of_many_nodes(driver):
    """KubeRay sets such an address on the head."""
    if reason := namespaces.skip_reason():
        pytest.skip(reason)
    with namespaces.cluster([{}, {"far": 1}]) as (head, _):
        head.run("ip", "route", "add", "default", "via", "192.0.2.254")  # Ray finds its address by a route.
        head.environment["RAY_ADDRESS"] = "127.0.0.1:6379"
        command = driver("""
            embedded.acquire()
            far, stored = Actor.options(resources={"far": 1}).remote(), [ray.put(bytes(1 << 20))]
            assert ray.get(far.call.remote(lambda: len(ray.get(stored[0]))), timeout=60) == 1 << 20
            assert not embedded.address().is_confined
        """)
        head.run(*command)
