"""Asking the actors whom a stalled reader is waiting for."""

from distinput.runtime.feeder import BufferStatus
from distinput.runtime.handout import Handout
from distinput.runtime.link import answers
from distinput.runtime.schedule import name_of
from distinput.runtime.worker import WorkerStatus


def survey(handout: Handout) -> tuple[list[WorkerStatus | None], list[BufferStatus | None]]:
    """Each actor's status, or `None` if it does not answer."""
    link = handout.link
    roles = {"worker": link.workers, "buffer": link.buffers}
    calls = [link.call(role, n, "status", handout.job.id) for role in roles for n in range(roles[role])]
    statuses = answers([call() for call in calls])
    return statuses[: link.workers], statuses[link.workers :]


def of_stall(handout: Handout) -> str:
    workers, buffers = survey(handout)
    causes = [
        f"{role} {number} does not answer: it is being restarted and cannot be scheduled, or is frozen"
        for role, statuses in (("worker", workers), ("buffer", buffers))
        for number, status in enumerate(statuses)
        if status is None
    ]
    for buffer in filter(None, buffers):
        for reader in buffer.awaited_readers:
            causes.append(
                f"{name_of(reader, handout.job.readers)} has stopped reading, and its buffer is full"
            )
        for lane in buffer.awaited_lanes:
            if (worker := workers[lane % len(workers)]) and lane in worker.stages:
                reading = f", reading {worker.file}" if worker.file else ""
                causes.append(
                    f"worker {lane % len(workers)} is in {worker.stages[lane] or 'its pipeline'}{reading}"
                )
    return "; ".join(causes or ["worker 0 may be making a first element, to learn element_spec"]) + "."
