"""The `peers` section: examples a second on each workload, beside the other loaders."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from benchmarks import markdown, ways
from benchmarks.isolate import isolated
from benchmarks.peers import PEERS
from benchmarks.settings import Results, Settings
from benchmarks.timing import (
    SAMPLE_SECONDS,
    Consumer,
    Loop,
    epoch_seconds,
    loop_over,
    median_or_reason,
    read_every_byte,
    rows_in,
)
from benchmarks.workloads import REPLICAS, WORKERS, WORKLOADS, Workload

DRIVER, STREAMS = "distinput, driver", "distinput, streams"
MISSING, UNSUPPORTED = "missing", "n/a"

_WAYS: dict[str, ways.Way] = {DRIVER: ways.on_driver, STREAMS: ways.run_over_streams}
_MAPPED = ("arrays", "table")
_TOUCHED = "{}, every byte read"
_METHOD = f"""\
Examples a second; the best distributed peer is in bold. {WORKERS} workers feed {REPLICAS} replicas, and \
each figure comes from a fresh process. It is the median of three samples after a warm-up epoch; a sample \
is one epoch, or as many in a row as last {SAMPLE_SECONDS} s. For streams, the driver times one \
`strategy.run` in which all {REPLICAS} replicas read their own streams at once. The consumer only counts \
rows, except under "every byte read", where it takes the maximum of every array."""

Rates = dict[str, Any]


def measure(settings: Settings) -> Iterator[tuple[str, Rates]]:
    for name in settings.workloads:
        workload = Workload(name, settings.data, settings.scale)
        rates = _race(settings, workload, [*_WAYS, *settings.peers], rows_in)
        yield name, rates
        if name in _MAPPED:
            loaders = [*_WAYS, *filter(None, [best_peer(rates)])]
            yield _TOUCHED.format(name), _race(settings, workload, loaders, read_every_byte)


def examples_per_second(loader: str, workload: Workload, consume: Consumer) -> float | str:
    if loader in _WAYS:
        from distinput import Strategy

        with Strategy(REPLICAS, WORKERS) as strategy:
            dist = strategy.distribute_dataset(workload.dataset())
            return _rate(_WAYS[loader](strategy, dist, consume), workload)
    if not find_spec(PEERS[loader].package):
        return MISSING
    try:
        return _rate(loop_over(PEERS[loader].build(workload), consume), workload)
    except NotImplementedError:
        return UNSUPPORTED


def best_peer(rates: Rates) -> str | None:
    rivals = [name for name, peer in PEERS.items() if not peer.note and isinstance(rates.get(name), float)]
    return max(rivals, key=rates.__getitem__, default=None)


def render(results: Results) -> str:
    names = [name for name in (*WORKLOADS, *map(_TOUCHED.format, _MAPPED)) if name in results]
    labels = {name: f"`{name}`" + (f" ({peer.note})" if peer.note else "") for name, peer in PEERS.items()}
    rows = [
        [labels.get(loader, loader), *(_cell(results[name], loader) for name in names)]
        for loader in (*_WAYS, *PEERS)
    ]
    header = ["Workload", "Best peer", "Target", "Driver", "Streams", "Streams over driver (target 1x)"]
    verdicts = markdown.table(header, [_verdicts(name, results[name]) for name in names])
    return "\n\n".join([_METHOD, markdown.table(["", *names], rows), verdicts])


def _race(settings: Settings, workload: Workload, loaders: list[str], consume: Consumer) -> Rates:
    """The loaders take turns, so that a slow minute of the machine's falls on all of them."""
    rounds: dict[str, list[Any]] = {loader: [] for loader in loaders}
    for _ in settings.rounds(3):
        for loader, rates in rounds.items():
            if not any(isinstance(rate, str) for rate in rates):
                python = settings.python_for(PEERS[loader].package if loader in PEERS else "distinput")
                rates.append(isolated(examples_per_second, loader, workload, consume, python=python))
                print(f"  {workload.name}, {loader}: {markdown.rate(rates[-1])}", flush=True)
    return {loader: median_or_reason(rates) for loader, rates in rounds.items()}


def _rate(loop: Loop, workload: Workload) -> float:
    def checked(epochs: int) -> int:
        seen = loop(epochs)
        assert seen == epochs * workload.examples, f"saw {seen} of {epochs * workload.examples} examples"
        return seen

    return workload.examples / epoch_seconds(checked)


def _cell(rates: Rates, loader: str) -> str:
    text = markdown.rate(rates.get(loader, ""))
    return f"**{text}**" if loader == best_peer(rates) else text


def _verdicts(name: str, rates: Rates) -> list[str]:
    def against(loader: str, other: str | None, target: float | None) -> str:
        if not other or isinstance(rates[loader], str) or isinstance(rates[other], str):
            return ""
        ratio = rates[loader] / rates[other]
        return markdown.times(ratio) + (f", {markdown.verdict(ratio >= target)}" if target else "")

    best, target = best_peer(rates), WORKLOADS[name].target if name in WORKLOADS else None
    return [
        name,
        f"`{best}`" if best else "none ran",
        markdown.times(target) if target else "none",
        *(against(way, best, target) for way in _WAYS),
        against(STREAMS, DRIVER, 1 if target else None),
    ]
