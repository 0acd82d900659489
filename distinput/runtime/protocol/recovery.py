"""The supervisor's side: noticing deaths, giving restarted actors their jobs again, and when to give up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from distinput.errors import DistinputError
from distinput.runtime.protocol.coordinator import Changes
from distinput.runtime.protocol.host import Gone, Host, Unreachable
from distinput.runtime.protocol.messages import NEVER, Job


@dataclass(eq=False)
class Member:
    """A worker or a buffer."""

    role: str
    number: int
    max_restarts: float
    life: str | None = None
    restarts: int = 0
    streak: int = 0  # deaths since a reader last made progress
    cause: str = ""  # of the last lost call, as Ray gave it

    def __str__(self) -> str:
        return f"{self.role} {self.number}"


@dataclass
class Installed:
    """What it takes to give an actor a job again."""

    job: Job
    recipe: Any  # for workers
    built: Sequence[Any] = ()  # what each worker made of it
    schedule: bytes | None = None  # for the coordinator, once it has changed


class Recovery:
    def __init__(self, host: Host, on_restart: Callable[[Member], None]):
        self.members: list[Member] = []
        self.jobs: dict[str, Installed] = {}
        self._host = host
        self._on_restart = on_restart

    def restore_arguments(self, member: Member) -> tuple[Any, ...]:
        """They name their life: a repeated call must not give two lives the same count of restarts."""
        jobs = list(self.jobs.values())
        if member.role == "worker":
            own = [
                (each.job, each.recipe, each.built[member.number] if each.built else None) for each in jobs
            ]
            is_last_life = member.streak >= member.max_restarts
            return member.life, own, is_last_life
        return member.life, [(each.job, each.schedule) for each in jobs], member.restarts

    async def supervise(self, member: Member) -> None:
        """Restores `member` after each death. Returns once it is dead for good."""
        try:
            while True:
                life = await self._ask(member, "watch", member.life)
                while life != member.life:
                    member.life, member.streak = life, member.streak + 1
                    if member.streak > member.max_restarts:
                        return
                    member.restarts += 1
                    self._on_restart(member)
                    given = set(self.jobs)
                    life = await self._ask(member, "restore", *self.restore_arguments(member))
                    for job in given - self.jobs.keys():  # The removal may have overtaken the restore.
                        await self._ask(member, "remove", job)
                for job in list(self.jobs):
                    self._host.spawn(self._reset(job))
        except Gone as error:
            member.cause = str(error)

    async def copy_schedules(self) -> None:
        """Keeps up with the coordinators, until the first buffer is dead for good."""
        last = Changes("", 0, {}, 0)
        while True:
            try:
                changes = await self._host.deliver("buffer", 0, "changes", last.life, last.version)
            except Gone:
                return
            for job, schedule in changes.schedules.items():
                if installed := self.jobs.get(job):
                    installed.schedule = schedule
            if changes.progress > (last.progress if changes.life == last.life else 0):
                for member in self.members:
                    member.streak = 0
            last = changes

    async def _ask(self, member: Member, method: str, *arguments: Any) -> Any:
        is_first = True
        while True:
            try:
                return await self._host.call(member.role, member.number, method, *arguments)
            except Unreachable as error:  # Later errors say only that the actor is being restarted.
                member.cause, is_first = str(error) if is_first else member.cause, False
                await self._host.pause()

    async def _reset(self, job: str) -> None:
        try:
            await self._host.deliver("buffer", 0, "coordinate", job, "reset", NEVER)
        except DistinputError, Gone:
            return  # The job has been closed or has failed, so there is nothing to start again.
