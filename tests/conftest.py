import os
from collections import OrderedDict

import pytest
from hypothesis import HealthCheck, settings

import distinput as di

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ.pop("RAY_ADDRESS", None)  # Tests kill actors, so they never join somebody's cluster.

_LIVE_STRATEGIES = 4
_MOSTLY_IN_ONE_PROCESS = ("tests/pipeline/", "tests/formats/", "tests/test_image.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Groups for `--dist=loadgroup`. Tests with many actors starve each other, so they take turns."""
    for item in items:
        group = "local" if item.nodeid.startswith(_MOSTLY_IN_ONE_PROCESS) else "actors"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def ray_session():
    """Keeps one embedded Ray running, so that each strategy need not start its own."""
    from distinput.runtime.cluster import embedded

    embedded.acquire()
    yield
    embedded.release()


@pytest.fixture(scope="session")
def strategies(ray_session):
    """`strategies(num_replicas, num_workers)` is a live strategy, shared with other tests."""
    live = OrderedDict()

    def get(num_replicas, num_workers):
        key = num_replicas, num_workers
        if key not in live:
            if len(live) == _LIVE_STRATEGIES:
                live.popitem(last=False)[1].close()
            live[key] = di.Strategy(num_replicas, num_workers, timeout=60)
        live.move_to_end(key)
        return live[key]

    yield get
    for strategy in live.values():
        strategy.close()
