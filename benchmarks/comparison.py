"""The `peers` section: examples a second on each workload, beside other loaders."""

from collections.abc import Iterator

from benchmarks.isolate import FAILED, isolated
from benchmarks.make_data import make_data
from benchmarks.markdown import number, times
from benchmarks.peers import PEERS, peer_rate
from benchmarks.settings import REPLICAS, WORKERS, Settings
from benchmarks.slow_store import slow_store
from benchmarks.timing import examples_per_second, on_driver, over_streams
from benchmarks.workloads import WORKLOADS, Workload

TITLE = f"Examples a second beside other loaders. {WORKERS} workers feed {REPLICAS} replicas."
HEADER = ["Workload", "Driver", "Streams", "Peer", "Its rate", "Driver / peer", "Streams / peer"]
ROWS = [*WORKLOADS]


def measure(settings: Settings, names: list[str]) -> Iterator[list[str]]:
    for name in names:
        workload = Workload(name, settings)
        make_data(workload)
        with slow_store(workload.folder):
            ours = isolated(our_rates, workload)
            ours = [FAILED, FAILED] if ours == FAILED else ours
            peers = WORKLOADS[name].best_peers if settings.peers is None else settings.peers
            for peer in peers:
                on_tensorflow = PEERS[peer].package == "tensorflow"
                python = settings.tensorflow_python if on_tensorflow else None
                theirs = isolated(peer_rate, peer, workload, python=python)
                yield [name, *map(number, ours), peer, number(theirs), *(times(r, theirs) for r in ours)]
            if not peers:
                yield [name, *map(number, ours), "", "", "", ""]


def our_rates(workload: Workload) -> list[float]:
    from distinput import Strategy

    rates = []
    with Strategy(REPLICAS, WORKERS) as strategy:
        for way in on_driver, over_streams:
            with strategy.distribute_dataset(workload.dataset()) as dist:
                rates.append(examples_per_second(way(strategy, dist), workload.examples))
    return rates
