"""Writing generated text into a page, and saying where it was measured."""

import os
import platform
import re
from contextlib import suppress
from datetime import date
from importlib import metadata
from pathlib import Path

from benchmarks.isolate import FAILED, isolated
from benchmarks.settings import Settings


def write_section(page: Path, name: str, text: str) -> None:
    """Replace what is between the section's markers, which are appended if the page lacks them."""
    opening, closing = f"<!-- generated: {name} -->", f"<!-- end generated: {name} -->"
    content = page.read_text("utf-8") if page.exists() else "# Performance\n"
    if opening not in content and closing not in content:
        content += f"\n## {name.capitalize()}\n\n{opening}\n{closing}\n"
    before, _, rest = content.partition(opening)
    if closing not in rest:
        raise ValueError(f"{page} must have {opening} and then {closing}, or neither.")
    page.write_text(f"{before}{opening}\n\n{text}\n\n{rest[rest.index(closing) :]}", "utf-8")


def describe_run(settings: Settings, packages: list[str]) -> str:
    from distinput import __version__  # Not at the top: TensorFlow's interpreter imports this module.

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    versions = [isolated(version_of, package, python=settings.python_for(package)) for package in packages]
    installed = ", ".join(version for version in versions if version not in (None, FAILED))
    return (
        f"Measured on {date.today()} at scale {settings.scale:g}, on {cores} cores of {_processor()} with "
        f"{memory:.0f} GiB, {platform.system()}, Python {platform.python_version()}, "
        f"distinput {__version__}, {installed}."
    )


def version_of(package: str) -> str | None:
    for name in (package, f"{package}-cpu"):
        with suppress(metadata.PackageNotFoundError):
            return f"{name} {metadata.version(name)}"
    return None


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    model = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return model[1] if model else platform.processor() or platform.machine()
