"""Run the benchmarks, and print each as a Markdown table, a row at a time."""

import argparse
import os
import platform
import re
import shutil
import sys
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

import distinput
from benchmarks import comparison, loader, markdown, remote, scaling, sweep
from benchmarks.isolate import FAILED
from benchmarks.peers import PEERS
from benchmarks.settings import ROOT, Settings

# Each has a TITLE, a HEADER, the names of its ROWS, and `measure(settings, names)`, which yields their cells.
SECTIONS: dict[str, Any] = {
    "peers": comparison,
    "loader": loader,
    "remote": remote,
    "scaling": scaling,
    "sweep": sweep,
}


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    options = vars(parser.parse_args(argv))
    sections, settings = options.pop("only"), Settings(**options)
    if unknown := set(settings.rows).difference(*(SECTIONS[name].ROWS for name in sections)):
        parser.error(f"no such rows: {', '.join(sorted(unknown))}")
    print(_describe_run(settings), flush=True)
    failed = False
    for section in map(SECTIONS.__getitem__, sections):
        if names := settings.chosen(section.ROWS):
            print(f"\n{section.TITLE}\n\n{markdown.header(section.HEADER)}", flush=True)
            for cells in section.measure(settings, names):
                print(markdown.row(cells), flush=True)
                failed |= FAILED in cells
    return int(failed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=SECTIONS, default=[*SECTIONS], help="the sections to run")
    add("--rows", nargs="+", default=[], help="the rows to run, by name")
    add("--peers", nargs="*", choices=PEERS, help="in place of each workload's best")
    add("--scale", type=float, default=1.0, help="multiplies the size of every input")
    add("--data", type=lambda path: Path(path).absolute(), default=ROOT / "benchmarks" / "data")
    add("--tensorflow-python", type=_interpreter, default=sys.executable)
    return parser


def _interpreter(name: str) -> str:
    if not (path := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return os.path.abspath(path)  # Resolving its link would leave the virtual environment.


def _describe_run(settings: Settings) -> str:
    info = Path("/proc/cpuinfo")
    model = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    cores = os.process_cpu_count()
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("ray", "numpy", "pyarrow", "torch"))
    return (
        f"Measured on {date.today()} at scale {settings.scale:g}, on {cores} cores of "
        f"{model[1] if model else platform.machine()}, with Python {platform.python_version()}, "
        f"distinput {distinput.__version__}, {versions}."
    )


if __name__ == "__main__":
    sys.exit(main())
