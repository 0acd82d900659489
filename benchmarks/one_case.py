"""Loop over one case of the sweep in this process, for a profiler to watch."""

import argparse
from pathlib import Path

from benchmarks import markdown, sweep
from benchmarks.cases import CASES
from benchmarks.settings import DEFAULT_DATA
from benchmarks.timing import epoch_seconds, rows_in


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.one_case", description=__doc__)
    parser.add_argument("case", choices=CASES, metavar="case", help="; ".join(CASES))
    parser.add_argument("--way", choices=sweep.WAYS, default=sweep.ONE_PROCESS)
    parser.add_argument("--size", choices=sweep.SIZES, default="large")
    parser.add_argument("--data", type=Path, default=DEFAULT_DATA)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--seconds", type=float, default=3.0)
    options = parser.parse_args()
    inputs = sweep.inputs_for(options.case, options.size, options.data.absolute(), options.scale)
    with (
        sweep.live_strategies() as strategies,
        sweep.opened(CASES[options.case], inputs, options.way, strategies) as loop_with,
    ):
        print(markdown.duration(epoch_seconds(loop_with(rows_in), options.seconds / 3)), "an epoch")


if __name__ == "__main__":
    main()
