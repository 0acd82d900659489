"""What one run of the benchmarks was asked to do."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
WORKERS, REPLICAS = 2, 4


@dataclass(frozen=True)
class Settings:
    data: Path
    scale: float = 1.0
    rows: Sequence[str] = ()
    peers: Sequence[str] | None = None  # None is each workload's best
    tensorflow_python: str = sys.executable

    def chosen(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self.rows or name in self.rows]

    def scaled(self, count: int, least: int = 4) -> int:
        return max(least, round(count * self.scale))
