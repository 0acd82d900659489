"""User code sees the caller's environment, folder, path and modules, wherever it runs."""

import copy
import dataclasses
import functools
import importlib
import os
import pickle
import sys
import textwrap
from typing import TYPE_CHECKING

import numpy as np
import pytest

import distinput as di
from distinput.runtime.plain_data import fingerprint
from distinput.runtime.settings import Settings

if TYPE_CHECKING:
    from decimal import Decimal

MODULE = """
    import dataclasses, threading

    size, lock, calls = 224, threading.Lock(), []

    class Config:
        rate = 0.5

    @dataclasses.dataclass
    class Crop:
        side: int = 1

    crop = Crop()

    def look(_):
        return repr((size, Config.rate, crop.side, "VERSION"[:9]))  # The slice is a constant of the code.
"""


@pytest.fixture
def strategy(strategies):
    return strategies(1, 1)


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes and imports a module in a folder that was not on the path when the actors started."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    name = f"user_{tmp_path.name}"

    def write(version, source=MODULE):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source).replace("VERSION", version))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write
    sys.modules.pop(name, None)


def in_worker(strategy, fn):
    with strategy.distribute_dataset(di.Dataset.range(1).map(fn)) as dist:
        [value] = dist.replica(0)
    return value


def test_environment_and_folder(strategy, tmp_path, monkeypatch):
    def look(_):
        return repr((os.environ.get("SCALE"), os.environ.get("HOME"), os.getcwd()))

    with monkeypatch.context() as patch:
        patch.setenv("SCALE", "3")
        patch.delenv("HOME", raising=False)
        patch.chdir(tmp_path)
        assert in_worker(strategy, look) == repr(("3", None, str(tmp_path)))
    assert in_worker(strategy, look) == look(0)


def test_plain_data_in_the_users_modules(strategy, write_module):
    module = write_module("one")
    name = module.__name__
    module.size, module.Config.rate, module.crop.side = 384, 0.1, 7
    expected = repr((384, 0.1, 7, "one"))
    assert in_worker(strategy, lambda x: importlib.import_module(name).look(x)) == expected
    module.size = 224
    assert in_worker(strategy, module.look) == module.look(0)


OBJECTS = """
    import os

    class Config:
        def __init__(self):
            self.size, self.resize = 224, max

    class Options(dict):
        __getattr__ = dict.__getitem__

    class Reader:
        def __init__(self):
            self.opened_by = os.getpid()

        def close(self): ...

    config, options, reader = Config(), Options(rate=1), Reader()

    def look(_):
        return repr((config.size, config.resize(1, 2), options.rate, reader.opened_by == os.getpid()))
"""


def test_objects_that_hold_only_settings_are_plain_data(strategy, write_module):
    module = write_module("one", OBJECTS)
    module.config.size, module.config.resize, module.options["rate"] = 384, min, 2
    assert in_worker(strategy, module.look) == repr((384, 1, 2, True))


def test_tensors_and_dtypes_are_plain_data():
    torch = pytest.importorskip("torch")
    first, again = ({"mean": torch.ones(3), "dtype": torch.half, "on": torch.device("cpu")} for _ in range(2))
    assert (data := fingerprint(first)[0]) == fingerprint(again)[0] and repr(pickle.loads(data)) == repr(
        first
    )
    assert fingerprint([torch.nn.Linear(1, 1)])[0] is None


LAZY = """
    import threading

    size, _is_loaded, _model, _labels = 224, False, None, []

    def look(_):
        global _is_loaded, _model
        if not _is_loaded:
            _labels.append("cat")
            _model, _is_loaded = threading.Lock(), True
        return repr((size, _model.locked(), _labels))
"""


def test_a_module_that_the_caller_has_set_up_sets_itself_up_in_a_worker(strategy, write_module):
    module = write_module("one", LAZY)
    module.size = 384
    expected = module.look(0)
    assert in_worker(strategy, module.look) == in_worker(strategy, module.look) == expected
    assert strategy.run(lambda: module.look(0)).values == (expected,)


def test_a_large_global_is_not_in_the_settings_and_arrives_writable(strategy, write_module):
    module = write_module("one")
    module.table = np.arange(1 << 20).reshape(-1, 2).T

    def look(_):
        module.table[0, 0] = 5
        return module.table.sum()

    assert len(pickle.dumps(Settings()._modules[module.__name__].data)) < 1000
    assert in_worker(strategy, look) == module.table.sum() + 5


def test_each_dataset_keeps_the_settings_that_it_was_distributed_with(strategy, write_module):
    module, streams = write_module("one"), []
    for module.size in (1, 2):
        streams.append(strategy.distribute_dataset(di.Dataset.range(3).map(module.look)).replica(0))
    assert [(first[1], second[1]) for first, second in zip(*streams, strict=True)] == [("1", "2")] * 3


def test_code_is_the_callers_whatever_its_file_says(strategy, write_module):
    module = write_module("one")
    write_module("edited")
    assert "one" in in_worker(strategy, module.look)
    importlib.reload(module)
    assert "edited" in in_worker(strategy, module.look)


def test_replicas_take_up_changes_and_keep_their_own_state(strategy, write_module, monkeypatch):
    module = write_module("one")
    strategy.run(lambda: module.calls.append(1))
    module.size = 384
    monkeypatch.setenv("SCALE", "3")
    assert strategy.run(lambda: (module.size, module.calls, os.environ["SCALE"])).values == ((384, [1], "3"),)


def test_annotations_may_name_what_is_never_imported(strategy):
    calls = []

    @dataclasses.dataclass
    class Row:
        number: Decimal

    def count(number: Decimal) -> Decimal:
        calls.append(number)
        return Row(len(calls)).number

    dataset = di.Dataset.range(1).map(count)
    assert dataset.element_spec is not None and not calls  # It tries a copy of the function.
    with strategy.distribute_dataset(dataset) as dist:
        assert list(dist.replica(0)) == [1]


def test_a_cached_function_that_cannot_be_imported(strategy):
    @functools.lru_cache(maxsize=32)
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert in_worker(strategy, lambda _: f"{fibonacci(80)} {fibonacci.cache_info().maxsize}") == (
        "23416728348467685 32"
    )


def test_inherited_variables_are_not_sent_and_reach_only_this_machine(ray_session, monkeypatch):
    monkeypatch.setenv("SET_BY_THE_PROGRAM", "its own value")
    sent = Settings()
    sent._modules = {}
    assert b"its own value" in pickle.dumps(sent)
    assert os.environ["PATH"].encode() not in pickle.dumps(sent)
    assert "its own value" not in repr(sent)
    near, far = copy.copy(sent), copy.copy(sent)
    far._source = os.getpid(), b"Another machine's process of this number has another environment."
    assert "PATH" not in far._environment and far._environment["SET_BY_THE_PROGRAM"] == "its own value"
    assert sys.platform != "linux" or near._environment["PATH"] == os.environ["PATH"]


def test_functions_see_the_callers_command_line(strategies, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--size", "384"])
    strategy = strategies(2, 2)
    dataset = di.Dataset.range(4).map(lambda _: int(sys.argv[2])).batch(4)
    with strategy.distribute_dataset(dataset) as dist:
        assert [row for step in dist for row in strategy.gather(step)] == [384] * 4
