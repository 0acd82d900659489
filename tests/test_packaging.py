"""A copy installed outside the checkout works. Its dependencies are borrowed from this environment."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

RUN_EXAMPLE = """
import runpy, sys
import distinput as di

def location(*_):
    return sys.modules["distinput"].__file__

with di.Strategy() as strategy:
    [in_worker] = strategy.distribute_dataset(di.Dataset.range(1).map(location))
    print(location(), *in_worker.values, *strategy.run(location).values, sep="\\n")
    runpy.run_path("digits.py", run_name="__main__")
"""


def run(*command, **options):
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def built_wheel(source):
    """By way of the source distribution, so that this is checked too."""
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    [wheel] = source.glob("dist/*-py3-none-any.whl")
    return wheel


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in ["init"], ["add", "."], ["commit", "-m", "Copy the working tree"]:
        run("git", *settings, *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement", [built_wheel, git_url])
def test_the_example_runs_on_an_installed_copy(requirement, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "distinput", source / "distinput")
    for name in "pyproject.toml", "README.md", ".gitignore":
        shutil.copy(ROOT / name, source)
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement(source))

    def modules(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.py")}

    assert modules(site) == modules(source)
    assert (site / "distinput" / "py.typed").is_file()
    [metadata] = site.glob("distinput-*.dist-info/METADATA")
    assert metadata.read_bytes().endswith((source / "README.md").read_bytes())

    shutil.copy(ROOT / "examples" / "digits.py", tmp_path)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    output = run(sys.executable, "-c", RUN_EXAMPLE, "--epochs", "2", cwd=tmp_path, env=environment)
    assert output.splitlines()[:3] == [str(site / "distinput" / "__init__.py")] * 3
    assert int(re.search(r"Test accuracy: (\d+)/360", output)[1]) > 300
