"""Make the data, run the benchmarks, and rewrite the generated parts of performance.md."""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from benchmarks import chart, comparison, latency, report, scaling, sweep
from benchmarks.isolate import FAILED
from benchmarks.make_data import make_data
from benchmarks.peers import PEERS
from benchmarks.settings import DEFAULT_DATA, ROOT, Settings
from benchmarks.workloads import WORKLOADS, Workload

SECTIONS: dict[str, Any] = {"peers": comparison, "sweep": sweep, "latency": latency, "scaling": scaling}

_CHART = "performance.png"
_PACKAGES = ["ray", "numpy", "pyarrow"]
_PEER_PACKAGES = ["torch", "tensorflow", "grain", "spdl"]


def main() -> int:
    options = vars(_parser().parse_args())
    sections, output = options.pop("only"), options.pop("output")
    settings = Settings(**options)
    store = ROOT / "benchmarks" / "results" / f"scale-{settings.scale:g}" / "results.json"
    output = output or (ROOT / "docs" if settings.scale == 1 else store.parent)
    for folder in (output, store.parent):
        folder.mkdir(parents=True, exist_ok=True)
    saved = json.loads(store.read_text()) if store.exists() else {}

    if {"peers", "latency"} & set(sections):
        for name in settings.workloads:
            make_data(Workload(name, settings.data, settings.scale))
    failed = False
    for name in sections:
        print(f"{name}:", flush=True)
        run = report.describe_run(settings, _PACKAGES + (_PEER_PACKAGES if name == "peers" else []))
        for row, figures in SECTIONS[name].measure(settings):
            saved[name] = {"run": run, "rows": saved.get(name, {}).get("rows", {}) | {row: figures}}
            store.write_text(json.dumps(saved, indent=1))
            failed |= f'"{FAILED}"' in json.dumps(figures)

    page = output / "performance.md"
    for name in filter(saved.__contains__, SECTIONS):
        parts = [SECTIONS[name].render(saved[name]["rows"]), saved[name]["run"]]
        if name == "peers":
            chart.draw(saved[name]["rows"], output / _CHART)
            parts.insert(0, f"![Examples a second, beside the distributed peers]({_CHART})")
        report.write_section(page, name, "\n\n".join(parts))
    print(f"Wrote {page}." + (" Some measurements failed." if failed else ""))
    return int(failed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="*", choices=SECTIONS, default=[*SECTIONS], help="with none, only rewrite the page")
    add("--data", type=lambda path: Path(path).absolute(), default=DEFAULT_DATA, help="reused if present")
    add("--output", type=Path, help="the page's folder: docs at scale 1, or else beside the saved results")
    add("--scale", type=float, default=1.0, help="multiplies the size of every input")
    add("--repeats", type=int, help="rounds to take the median of: 1 for the sweep, and 3 for the rest")
    add("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    add("--peers", nargs="*", choices=PEERS, default=[*PEERS])
    add("--cases", nargs="+", default=[], help="sweep and latency rows whose names contain one of these")
    add("--replicas", nargs="+", type=int, default=[2, 4, 8, 16, 32], help="for the scaling section")
    add("--torch-python", type=_interpreter, default=sys.executable, help="for torch, ray.data, grain, spdl")
    add("--tensorflow-python", type=_interpreter, default=sys.executable)
    return parser


def _interpreter(name: str) -> str:
    if not (path := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return os.path.abspath(path)  # Resolving its link would leave the virtual environment.


if __name__ == "__main__":
    sys.exit(main())
