"""What one run of the benchmarks was asked to do."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
DEFAULT_DATA = ROOT / "benchmarks" / "data"

Results = dict[str, Any]  # a section's figures by row, so that a filtered run replaces only its own rows


@dataclass(frozen=True)
class Settings:
    data: Path
    scale: float = 1.0
    repeats: int | None = None
    workloads: Sequence[str] = ()
    cases: Sequence[str] = ()
    peers: Sequence[str] = ()
    replicas: Sequence[int] = ()
    torch_python: str = sys.executable
    tensorflow_python: str = sys.executable

    def rounds(self, default: int) -> range:
        return range(self.repeats or default)

    def python_for(self, package: str) -> str:
        if package == "tensorflow":
            return self.tensorflow_python
        return self.torch_python if package in ("torch", "ray", "grain", "spdl") else sys.executable

    def chosen_cases(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self.cases or any(part in name for part in self.cases)]


def scaled(count: int, scale: float, least: int = 1) -> int:
    return max(least, round(count * scale))
