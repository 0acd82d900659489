"""Whether the trainer is waiting, and for what."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from distinput.pipeline.core.checkpoint import Position
from distinput.runtime.client import diagnosis
from distinput.runtime.client.handle import Handle
from distinput.runtime.protocol.messages import Reader, Timing
from distinput.runtime.protocol.schedule import name_of
from distinput.runtime.transport.client import answers

_WAITING = 0.05  # A reader that waits for less of its time than this is not held up.
_STRAGGLER = 1.25  # how much longer than the quickest a replica must work to be named


class Stats(dict[str, Any]):
    """The figures as a dict; `str()` gives them as a report, whose first line is `summary`."""

    def __str__(self) -> str:
        lines = [self["summary"], "", "Time in each stage, over all workers:"]
        total = sum(self["stage_seconds"].values()) or 1
        width = max(map(len, self["stage_seconds"]), default=0)
        for stage, seconds in self["stage_seconds"].items():
            lines.append(f"  {stage:<{width}}  {seconds:9.3f} s  {seconds / total:4.0%}")
        lines.append("Readers:")
        for name, reader in self["readers"].items():
            lines.append(
                "  {}: {steps} steps in {seconds:.3f} s, {waited:.3f} s waiting".format(name, **reader)
            )
        lines.append(
            "Buffer fill: " + ", ".join(f"{name} {fill:.0%}" for name, fill in self["buffer_fill"].items())
        )
        if self["sources"]:
            lines.append("Sources:")
        for name, source in self["sources"].items():
            lines.append("  {}: {examples} examples, {passes:.2f} passes".format(name, **source))
        lines.append(f"Skipped records: {self['skipped_records']}")
        lines.append(
            "Restarts: " + (", ".join(f"{name}: {n}" for name, n in self["restarts"].items()) or "0")
        )
        return "\n".join(lines)

    __repr__ = __str__


def collect(
    handle: Handle, loaded: Position | None, restarts: dict[str, int], run_seconds: list[float]
) -> Stats:
    """`run_seconds` is how long each replica's actor has worked in `run` on steps from the driver.

    `loaded` is where the next loop will start, if that has been set since the last.
    """
    workers, buffers = diagnosis.survey(handle)
    timings: dict[Reader | None, Timing] = {}
    for buffer in filter(None, buffers):
        for reader, timing in buffer.timings.items():
            timings[reader] = timings.get(reader, Timing()).plus(timing)
    readers = {
        name_of(reader, handle.job.readers): timings[reader]
        for reader in sorted(timings, key=lambda r: r or (-1, 0))
    }
    stages: Counter[str] = Counter()
    for worker in filter(None, workers):
        stages.update(worker.seconds)
    sources = None
    if handle.names_sources:
        position = loaded or (buffers[0] and buffers[0].reached) or Position(0, handle.job.seeds)
        [sources] = answers([handle.client.call("worker", 0, "sources", handle.job.id, position)()])
    return report(
        readers,
        stages,
        run_seconds=run_seconds,
        buffer_fill={f"worker {n}": w.nbytes / handle.job.buffer_bytes for n, w in enumerate(workers) if w},
        skipped=sum(worker.skipped for worker in workers if worker),
        restarts=restarts,
        sources=sources,
    )


def report(
    readers: dict[str, Timing],
    stages: Counter[str],
    *,
    run_seconds: Sequence[float] = (),
    buffer_fill: dict[str, float] | None = None,
    skipped: int = 0,
    restarts: dict[str, int] | None = None,
    sources: dict[str, dict[str, float]] | None = None,
) -> Stats:
    work = {
        name: timing.seconds - timing.waited - timing.synced
        for name, timing in readers.items()
        if name != "the driver"
    }
    work = work or {f"replica {number}": seconds for number, seconds in enumerate(run_seconds)}
    wait = max((timing.waited / timing.seconds for timing in readers.values() if timing.seconds), default=0.0)
    bottleneck, summary = _verdict(readers, wait, stages, work)
    return Stats(
        summary=summary,
        bottleneck=bottleneck,
        wait_fraction=wait,
        stage_seconds=dict(stages.most_common()),
        readers={name: timing._asdict() for name, timing in readers.items()},
        buffer_fill=buffer_fill or {},
        skipped_records=skipped,
        restarts=restarts or {},
        sources=sources or {},
    )


def _verdict(
    readers: dict[str, Timing], wait: float, stages: Counter[str], work: dict[str, float]
) -> tuple[str | None, str]:
    if not any(timing.steps or timing.waited for timing in readers.values()):
        return None, "Nothing has been read yet."
    waiting = f"The trainer is {'' if wait >= _WAITING else 'not '}waiting for input ({wait:.0%} of its time)"
    if len(work) > 1:
        slowest = max(work, key=work.__getitem__)
        own = readers.get(slowest) or readers["the driver"]
        # A replica that spends most of its time waiting for input is not what holds the others up.
        if (
            work[slowest] > _STRAGGLER * min(work.values()) + _WAITING * own.seconds
            and own.waited < own.seconds / 2
        ):
            return slowest, f"The trainer is waiting for {slowest}, which is slower than the other replicas."
    if wait < _WAITING or not stages:
        return None, f"{waiting}."
    stage, seconds = stages.most_common(1)[0]
    return (
        stage,
        f"{waiting}, most of all for {stage} ({seconds / (stages.total() or 1):.0%} of the workers' time).",
    )
