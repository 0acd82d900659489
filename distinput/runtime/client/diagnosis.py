"""Asking the actors whom a stalled reader is waiting for."""

from distinput.runtime.actors.worker import WorkerStatus
from distinput.runtime.client.handle import Handle
from distinput.runtime.protocol.feeder import BufferStatus
from distinput.runtime.protocol.schedule import name_of
from distinput.runtime.transport.client import answers


def survey(handle: Handle) -> tuple[list[WorkerStatus | None], list[BufferStatus | None]]:
    """Each actor's status, or `None` if it does not answer."""
    client = handle.client
    roles = {"worker": client.workers, "buffer": client.buffers}
    calls = [client.call(role, n, "status", handle.job.id) for role in roles for n in range(roles[role])]
    statuses = answers([call() for call in calls])
    return statuses[: client.workers], statuses[client.workers :]


def of_stall(handle: Handle) -> str:
    workers, buffers = survey(handle)
    causes = [
        f"{role} {number} does not answer: it is being restarted and cannot be scheduled, or is frozen"
        for role, statuses in (("worker", workers), ("buffer", buffers))
        for number, status in enumerate(statuses)
        if status is None
    ]
    for buffer in filter(None, buffers):
        for reader in buffer.awaited_readers:
            causes.append(
                f"{name_of(reader, handle.job.readers)} has stopped reading, and its buffer is full"
            )
    awaited = {shard % len(workers) for buffer in filter(None, buffers) for shard in buffer.awaited_shards}
    busy = {number: worker for number, worker in enumerate(workers) if worker and worker.stages}
    # A worker that waits for another's rows is in no stage, and the other need not be awaited by a buffer.
    in_a_stage = {number for number, worker in busy.items() if any(worker.stages.values())}
    blamed = awaited & busy.keys()
    for number in sorted(blamed if blamed <= in_a_stage else in_a_stage or blamed):
        stage = next(filter(None, busy[number].stages.values()), "its pipeline")
        reading = f", reading {busy[number].file}" if busy[number].file else ""
        causes.append(f"worker {number} is in {stage}{reading}")
    return "; ".join(causes or ["worker 0 may be making a first element, to learn element_spec"]) + "."
