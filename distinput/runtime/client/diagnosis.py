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
        for shard in buffer.awaited_shards:
            if (worker := workers[shard % len(workers)]) and shard in worker.stages:
                reading = f", reading {worker.file}" if worker.file else ""
                causes.append(
                    f"worker {shard % len(workers)} is in {worker.stages[shard] or 'its pipeline'}{reading}"
                )
    return "; ".join(causes or ["worker 0 may be making a first element, to learn element_spec"]) + "."
