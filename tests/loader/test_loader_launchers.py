"""The example under real launchers, on machines that are network namespaces."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import namespaces
import pytest

pytest.importorskip("torch")
import torch

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "torch_loader.py"

# The example, with rank 0 keeping its second checkpoint, and dying after its first if it is told to.
WATCHED = """
import dataclasses, os, runpy, shutil, signal, sys, time
import psutil, ray
from distinput.runtime.cluster import embedded

replace, saves = os.replace, []

def replace_and_watch(new, path):
    replace(new, path)
    if str(path).endswith(".pt"):
        saves.append(path)
        if len(saves) == 1:
            print("nodes", sorted(node["NodeManagerAddress"] for node in ray.nodes()))
            print("token", len(embedded.address().token), flush=True)
            if os.path.exists(doom := f"{path}.doom"):
                os.remove(doom)
                os.kill(os.getpid(), signal.SIGKILL)
        if len(saves) == 2:
            shutil.copy(path, f"{path}.second")

os.replace = replace_and_watch
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
if os.environ["RANK"] != "0":
    time.sleep(2)  # It must outlast the Ray that rank 0 takes with it.
print("rank", os.environ["RANK"], "is done")
"""

# Enough of SLURM for the batch file: two tasks on this machine.
STAND_INS = {
    "scontrol": "echo 127.0.0.1",
    "srun": """
        while [[ $1 == --* ]]; do shift; done
        for task in 0 1; do SLURM_PROCID=$task SLURM_LOCALID=$task "$@" & tasks+=($!); done
        for task in "${tasks[@]}"; do wait $task || exit; done
    """,
    "python": f'exec {sys.executable} "$@"',
}


@pytest.fixture(scope="module")
def expected():
    """The weights after two epochs in one process."""
    example = importlib.util.module_from_spec(importlib.util.spec_from_file_location("example", EXAMPLE))
    example.__spec__.loader.exec_module(example)
    with mock.patch.object(sys, "argv", ["", "--epochs=2", "--workers=0"]), torch.random.fork_rng():
        return example.main().cpu().state_dict()


@pytest.fixture
def machines():
    if reason := namespaces.skip_reason():
        pytest.skip(reason)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Its path is short, for Ray's sockets.
        variables = {"GLOO_SOCKET_IFNAME": "eth0", "RAY_TMPDIR": folder, "CUDA_VISIBLE_DEVICES": ""}
        variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # Or gloo finds the last attempt's addresses.
        with namespaces.network(2, variables) as machines:
            yield machines
            for machine in machines:
                machine.run("sh", "-c", f'while [ -n "$(ls {folder})" ]; do sleep 0.1; done', timeout=20)


def torchrun(machines, ranks, checkpoint, restarts=0):
    """What all ranks printed. `ranks` has a number for each machine."""
    (script := checkpoint.parent / "watched.py").write_text(WATCHED)

    def on(number):
        return machines[number].run(
            *(
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--nnodes=2",
                f"--nproc-per-node={ranks[number]}",
            ),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint={machines[0].ip}:29400", f"--max-restarts={restarts}"),
            *(f"--rdzv-conf=is_host={int(number == 0)}", f"--local-addr={machines[number].ip}"),
            *(script, EXAMPLE, "--epochs=2", f"--checkpoint={checkpoint}"),
            timeout=150,
        )

    with ThreadPoolExecutor() as pool:
        return "".join(pool.map(on, range(len(machines))))


def assert_ends_with(expected, checkpoint):
    torch.testing.assert_close(torch.load(checkpoint)["network"], expected, atol=1e-4, rtol=0)


@pytest.mark.timeout(600)
def test_two_machines_end_with_the_weights_of_one_process(machines, expected, tmp_path):
    printed = torchrun(machines, (1, 1), first := tmp_path / "first.pt")
    assert f"nodes {[machine.ip for machine in machines]}" in printed and "token 64" in printed
    assert printed.count("on 241 examples") == printed.count("is done") == 2
    assert_ends_with(expected, first)

    # From mid-epoch on three ranks, one of which is killed, so that torchrun starts them all again.
    shutil.copy(f"{first}.second", second := tmp_path / "second.pt")
    assert '"epoch":0,"step":10' in torch.load(second)["loader"]["state"]
    Path(f"{second}.doom").touch()
    printed = torchrun(machines, (1, 2), second, restarts=2)
    assert printed.count("token 64") == 2 and printed.count("is done") == 3
    assert_ends_with(expected, second)


def test_the_slurm_file_runs_on_slurms_variables(machines, expected, tmp_path):
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "examples").symlink_to(EXAMPLE.parent)
    variables = ["SLURM_JOB_NODELIST=a", "SLURM_JOB_ID=7", "SLURM_NTASKS=2", "SLURM_CPUS_PER_TASK=1"]
    machines[0].run(
        *("env", f"--chdir={tmp_path}", f"PATH={tmp_path}:{os.environ['PATH']}", *variables),
        *("bash", ROOT / "cluster_configs" / "slurm.sbatch", "--epochs=2"),
    )
    assert_ends_with(expected, tmp_path / "run-7.pt")


FAILING = """
import sys, torch.distributed as dist
from distinput.torch import DataLoader

dist.init_process_group("gloo")
for step, batch in enumerate(DataLoader(range(100_000), 2, num_workers=1)):
    if step == 5 and dist.get_rank() == 0:
        sys.exit(3)
    dist.all_reduce(batch)
"""


def test_a_failing_rank_does_not_wait_for_those_that_wait_for_it(machines):
    """With no launcher to end the others. Rank 0 takes the Ray of both machines with it."""

    def start(rank):
        variables = [f"RANK={rank}", "WORLD_SIZE=2", f"MASTER_ADDR={machines[0].ip}", "MASTER_PORT=29500"]
        return machines[rank].start("env", *variables, sys.executable, "-c", FAILING, stderr=subprocess.PIPE)

    ranks = [start(0), start(1)]
    errors = [rank.communicate(timeout=150)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [3, 1], errors
    assert "all_reduce" in errors[1] and "Traceback" not in errors[0]


SPAWNING = """
import sys, torch
from distinput.torch import DataLoader

class Squares:
    def __len__(self):
        return 5

    def __getitem__(self, key):
        return key * key

def main(rank):
    loader = main.kept = DataLoader(Squares(), 5, num_workers=1)
    print(next(iter(loader)).tolist())

if __name__ == "__main__":
    torch.multiprocessing.spawn(main)
"""


def test_a_spawned_process_sends_its_scripts_classes_and_exits(tmp_path):
    (script := tmp_path / "spawning.py").write_text(SPAWNING)
    assert subprocess.check_output([sys.executable, script], text=True, timeout=150) == "[0, 1, 4, 9, 16]\n"
