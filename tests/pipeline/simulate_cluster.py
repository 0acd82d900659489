"""What the exchange costs each of 256 workers on 32 machines: `python tests/pipeline/simulate_cluster.py`."""

import sys
import tempfile
from pathlib import Path
from time import process_time

sys.path.append(str(Path(__file__).parents[1]))

from simulation import Simulation

import distinput as di

WORKERS, ON_A_MACHINE, FILES, LINES, BATCH = 256, 8, 32, 8192, 8192


def main(folder):
    for number in range(FILES):
        Path(folder, f"{number}.txt").write_text(f"{'x' * 99}\n" * LINES)
    lines = di.Dataset.from_text(folder)
    pipelines = {"shuffle": lines.shuffle(65_536), "filter, shuffle": lines.filter(bool).shuffle(65_536)}
    print("| Pipeline | Board calls | Posts read | Fetches | CPU for a row of the stream |")
    print("|---" * 5 + "|")
    for name, dataset in pipelines.items():
        simulation = Simulation(dataset.batch(BATCH), WORKERS, WORKERS, machine=ON_A_MACHINE, budget=64 << 20)
        start = process_time()
        steps = sum(1 for _ in simulation.steps())
        seconds = process_time() - start - simulation.counts["transport seconds"]
        each = [simulation.counts[key] / WORKERS / steps for key in ("syncs", "posts read", "fetches")]
        figures = " | ".join(f"{figure:.2f}" for figure in each)
        print(f"| {name} | {figures} | {seconds / WORKERS / (FILES * LINES) * 1e9:.0f} ns |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
