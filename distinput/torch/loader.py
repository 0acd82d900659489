"""The loader: its arguments, its position, and how the ranks begin an epoch together."""

import json
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any

import torch
from torch.utils import data

from distinput.errors import CheckpointError, check_int
from distinput.pipeline import resume
from distinput.pipeline.core import checkpoint
from distinput.pipeline.core.checkpoint import Position
from distinput.pipeline.core.hashing import mix
from distinput.pipeline.core.meter import Meter
from distinput.pipeline.core.node import drawn_seeds, with_seeds_from
from distinput.pipeline.core.seeds import forked, global_seed, seed_caches
from distinput.pipeline.dataset import Dataset
from distinput.runtime.cluster.rendezvous import Ranks
from distinput.torch import in_process, sampling
from distinput.torch.epochs import Followers
from distinput.torch.iterator import LoaderIterator, Pinned, Progress, can_pin
from distinput.torch.plan import Epoch, Settings, Share
from distinput.torch.ranks import ranks_of, size_of
from distinput.torch.sampling import Order
from distinput.torch.supply import AtHand, Cargo
from distinput.torch.terms import SAY_WHICH, Terms, check, fingerprint, with_layout
from distinput.torch.workers import Workers

_DEFAULT_TIMEOUT = 600.0
_MIN_MEETING_SECONDS = 30.0  # `timeout` is meant for a batch, and ranks may well be further apart.
_PREFETCH_BYTES = 32 << 20  # for each worker and each unit of `prefetch_factor`


class DataLoader[T]:
    """Takes the arguments of `torch.utils.data.DataLoader`. docs/pytorch.md has the rest.

    It is no subclass of that, which frameworks would take apart and shard again.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        count: Callable[[Any], Any] | None = None,
        presharded: bool | None = None,
        group: Any = None,
    ):
        is_pipeline = isinstance(dataset, Dataset)
        if is_pipeline and (shuffle or sampler is not None or batch_sampler is not None):
            raise ValueError(
                "A distinput Dataset sets its own order: pass no shuffle, sampler or batch_sampler."
            )
        if is_pipeline and batch_size is not None and dataset.plan.batch_axes:
            raise ValueError(
                "The Dataset makes batches already. Leave out its batch(), or pass batch_size=None."
            )
        if count is not None and not callable(count):
            raise TypeError(f"count must be a function of one rank's batch, not {type(count).__name__}.")
        if not isinstance(presharded, bool | None):
            raise TypeError(f"presharded must be True, False or None, not {presharded!r}.")
        if not (group is None or group is False or isinstance(group, torch.distributed.ProcessGroup)):
            raise TypeError(f"group must be a process group of this rank, None or False, not {group!r}.")
        # torch checks its own arguments, and fills in their defaults.
        theirs = data.DataLoader(
            () if is_pipeline else dataset,  # type: ignore[arg-type]
            batch_size,
            shuffle and not (presharded and sampling.length_of(dataset) == 0),  # A share may be empty.
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            drop_last=drop_last,
            timeout=timeout,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
        )
        self.dataset = dataset
        self.batch_size, self.drop_last = theirs.batch_size, theirs.drop_last
        self.sampler, self.batch_sampler = theirs.sampler, theirs.batch_sampler
        self.collate_fn, self.worker_init_fn, self.count_fn = theirs.collate_fn, worker_init_fn, count
        self.num_workers = check_int("num_workers", num_workers)
        self.prefetch_factor, self.persistent_workers = theirs.prefetch_factor, persistent_workers
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device
        self.timeout, self.generator = timeout, generator
        self.multiprocessing_context, self.in_order = theirs.multiprocessing_context, in_order
        self.presharded, self.group = presharded, group

        is_iterable = isinstance(dataset, data.IterableDataset)
        self._kind: Any = "pipeline" if is_pipeline else "iterable" if is_iterable else "map"
        self._has_batch_sampler = batch_sampler is not None
        self._sampler = batch_sampler if self._has_batch_sampler else sampler  # the user's own
        self._shuffle = bool(shuffle) and self._kind == "map"
        self._followers = Followers([dataset, self._sampler, getattr(self._sampler, "sampler", None)])
        self._seed = None if seed is None else check_int("seed", seed)
        self._is_seeded = False
        self._next = Position(0, ())
        self._skipped = 0
        self._progress: Progress | None = None  # of the latest iterator, until the position is set
        self._batches: list[int | None] | None = None  # in each presharded rank's share
        self._is_compared = False
        self._meter = Meter()
        self._workers: Workers | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_workers": None, "_meter": Meter()}

    @property
    def epoch(self) -> int:
        """The epoch that the next `iter()` is in."""
        return self._upcoming().epoch

    @property
    def count(self) -> Any:
        """The latest step's real examples on all ranks, or the sum of `count(batch)` over the ranks."""
        return self._progress and self._progress.count

    @property
    def is_repeat(self) -> bool:
        """Whether the latest batch only fills this rank's place, in a step with too few examples."""
        return bool(self._progress and self._progress.seat and self._progress.seat.is_repeat)

    def __len__(self) -> int:
        """The steps in a whole epoch. If presharded, the first call asks the other ranks."""
        ranks = size_of(self.group)
        if self._is_presharded(ranks):
            shares = self._batches_of_all(self._ranks())
            batches = None if None in shares else sum(filter(None, shares))
        else:
            batches = self._own_batches(ranks)
        if batches is None:
            raise TypeError("This loader has no len(), since its dataset or sampler has none.")
        return batches // ranks if self.drop_last else -(-batches // ranks)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[T]:
        ranks = self._ranks()
        settings = self._settings(ranks.size)
        if settings.presharded:
            self._batches_of_all(ranks)  # Another rank may be asking, in `len()`.
        if self._progress and self._progress.has_ended:
            self._followers.advance(self.epoch)
        ranks.assemble()
        terms = ranks.each(lambda: self._terms(settings, ranks.size))
        check(terms)
        self._is_compared, self._batches = True, [each.batches for each in terms]
        deliveries, start = self._run(ranks, settings, terms)
        if self.pin_memory and can_pin():
            deliveries = Pinned(deliveries, ahead=self.num_workers > 0)
        elif self.pin_memory:
            warnings.warn("pin_memory=True has no effect, since no accelerator here uses it.", stacklevel=2)
        self._progress = Progress(start, self._skipped, perf_counter())
        self._next, self._skipped = start.next_epoch(), 0
        return LoaderIterator(self, deliveries, self._progress, ranks)

    def set_epoch(self, epoch: int) -> None:
        """Make the next `iter()` begin epoch `epoch`. The rest of that epoch, if just loaded, is kept."""
        epoch = check_int("epoch", epoch, 0)
        upcoming = self._upcoming()
        self._go_to(upcoming if epoch == upcoming.epoch else upcoming.start_of(epoch))

    def skip(self, steps: int) -> None:
        """Make the next `iter()` pass over its first `steps` steps, for a framework that resumes by count."""
        self._skipped = check_int("steps", steps, 0)

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint as of the last batch yielded: small JSON-able data that holds for all ranks."""
        position = self._progress.position() if self._progress else self._seeded_next()
        return checkpoint.write(self._identity(size_of(self.group), bool(position.step)), position)

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        """Make the next `iter()` go on from `state`, which may come from another world size.

        With `strict=False`, a distinput `Dataset` may have other weights and further named sources.
        """
        ranks, (position, _) = size_of(self.group), checkpoint.parse(state)
        if self._kind == "pipeline" and position.layout:
            raise CheckpointError("The checkpoint is not from one stream of this Dataset.")
        if self._is_shared_pipeline(ranks):
            position = resume.load(self.dataset.plan, state, strict)
        else:
            checkpoint.read(state, self._identity(ranks, is_mid_epoch=bool(position.step)))
        self._is_seeded = True
        self._go_to(position)

    def stats(self) -> Any:
        """Whether the trainer has waited in this epoch, and for what. A dict that prints as a report."""
        from distinput.runtime import stats  # which imports Ray
        from distinput.runtime.protocol.messages import Timing

        if self._workers and (of_workers := self._workers.stats()):
            return of_workers
        progress = self._progress or Progress(self._next, 0, perf_counter())
        timing = Timing(progress.steps, perf_counter() - progress.began, progress.waited)
        return stats.report({"this rank": timing}, Counter(self._meter.seconds), skipped=self._meter.skipped)

    def close(self) -> None:
        """End the workers, once the other ranks have read as far. A later `iter()` starts new ones."""
        if self._workers:
            self._workers.close()

    def __enter__(self) -> DataLoader[T]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ranks(self) -> Ranks:
        return ranks_of(self.group, max(self.timeout or _DEFAULT_TIMEOUT, _MIN_MEETING_SECONDS))

    def _is_presharded(self, ranks: int) -> bool:
        return ranks > 1 and bool(self.presharded)

    def _is_shared_pipeline(self, ranks: int) -> bool:
        return self._kind == "pipeline" and not self._is_presharded(ranks)

    def _settings(self, ranks: int) -> Settings:
        if ranks > 1 and self.presharded is None:
            sampler = sampling.innermost(self._sampler)
            if self._kind == "iterable" or (
                sampler is not None and type(sampler) not in sampling.OWN_SAMPLERS
            ):
                unknown = type(self.dataset if sampler is None else sampler).__name__
                raise ValueError(
                    f"There is no telling whether {unknown} splits the data by rank. {SAY_WHICH}"
                )
        return Settings(
            self._kind,
            self.batch_size,
            self._has_batch_sampler,
            self._shuffle,
            self.drop_last,
            self.num_workers,
            self._is_presharded(ranks),
            self.count_fn is not None,
        )

    def _identity(self, ranks: int, is_mid_epoch: bool) -> str:
        """What a checkpoint must match. Between epochs, the data may change."""
        if self._is_shared_pipeline(ranks):
            return checkpoint.identify(self.dataset.plan)
        described = ["DataLoader"]
        if is_mid_epoch and self._is_presharded(ranks):
            described.append(
                f"presharded data on {ranks} ranks, with num_workers={self.num_workers} "
                f"and batch_size={self.batch_size}"
            )
        elif is_mid_epoch and self._kind == "map":
            order = "a sampler" if self._sampler is not None else f"shuffle={self._shuffle}"
            described.append(f"a dataset of length {sampling.length_of(self.dataset)} with {order}")
        elif is_mid_epoch:
            described.append("an IterableDataset")
        return json.dumps(described)

    def _own_sampler(self, ranks: int) -> Any:
        return sampling.for_ranks(self._sampler, ranks, self._is_presharded(ranks))

    def _own_batches(self, ranks: int) -> int | None:
        length = sampling.length_of(self.dataset if self._sampler is None else self._own_sampler(ranks))
        if length is None or self.batch_size is None:
            return length
        return length // self.batch_size if self.drop_last else -(-length // self.batch_size)

    def _batches_of_all(self, ranks: Ranks) -> list[int | None]:
        if self._batches is None:
            ranks.assemble()
            self._batches = ranks.each(lambda: self._own_batches(ranks.size))
        return self._batches

    def _upcoming(self) -> Position:
        """Where the next `iter()` starts. An iterator that was dropped unread gives its epoch back."""
        if (progress := self._progress) and progress.is_void:
            self._next, self._skipped, self._progress = (
                progress.start,
                self._skipped or progress.skipped,
                None,
            )
        return self._next

    def _go_to(self, position: Position) -> None:
        self._next, self._progress = position, None
        self._followers.set_epoch(position.epoch)

    def _seeded_next(self) -> Position:
        """A seed is drawn as late as torch draws its own."""
        if not self._is_seeded:
            generator, seed = self.generator or sampling.generator_of(self._sampler), self._seed
            if seed is None:
                device = generator.device if generator else "cpu"
                seed = int(torch.randint(2**53, (), generator=generator, device=device))
            plan = self.dataset.plan if self._kind == "pipeline" else None
            seeds = drawn_seeds(with_seeds_from(plan, seed)) if plan else ()
            shared = global_seed(plan, seed) if plan else forked(0, seed)
            self._next = Position(self.epoch, tuple(seeds), global_seed=shared)
            self._is_seeded = True
        return self._upcoming()

    def _terms(self, settings: Settings, ranks: int) -> Terms:
        compares = ranks > 1 and self.presharded is None and self._kind == "map" and not self._is_compared
        workers = self._workers
        return Terms(
            settings,
            self._identity(ranks, is_mid_epoch=True),
            fingerprint(self.dataset, sampling.innermost(self._sampler)) if compares else None,
            self._seeded_next(),
            self._skipped,
            None if self.presharded is False else self._own_batches(ranks),
            workers.jobs_in_use()
            if workers and workers.is_open and workers.count == self.num_workers
            else None,
        )

    def _run(self, ranks: Ranks, settings: Settings, terms: list[Terms]) -> tuple[Iterator[Any], Position]:
        start = terms[0].start
        if self._kind == "pipeline":
            seed_caches(self.dataset.plan, start.global_seed)
        seed = mix(start.global_seed, start.epoch)
        workers = self._start_workers(ranks, terms) if self.num_workers else None
        cargo = Cargo(self.dataset, self.collate_fn, self.count_fn, self.worker_init_fn)
        order: Order | None = None
        shipment: Any = None

        def prepare() -> tuple[Share, int, Any]:
            nonlocal order, shipment
            if self._sampler is not None and (settings.presharded or ranks.rank == 0):
                sampler = self._own_sampler(ranks.size)
                order = sampling.draw(sampler, self._has_batch_sampler, mix(seed, ranks.rank))
            if workers:
                reports_rank = self.presharded or (self.presharded is None and ranks.size == 1)
                # A pipeline that the ranks share travels in the plan.
                sent = cargo._replace(dataset=None) if self._is_shared_pipeline(ranks.size) else cargo
                shipment = workers.ship(sent, order if settings.presharded else None, reports_rank)
            is_serial = self._kind == "pipeline" and self.dataset.cardinality() < 0
            sizes = order.sizes if order and settings.presharded else None
            share = Share(sizes, 1 if is_serial else max(1, self.num_workers))
            return share, order.signature() if order else 0, shipment

        shares, signatures, shipments = zip(*ranks.each(prepare), strict=True)
        start = with_layout(start, settings, ranks.size, mix(*filter(None, signatures)) >> 32)
        name = type(self.dataset).__name__
        if workers is None:
            if self._sampler is not None and not settings.presharded:
                order = ranks.broadcast(order)
            epoch = Epoch(
                settings, ranks.size, start, self._skipped, AtHand(seed, cargo, order), name, shares
            )
            self._meter = Meter()
            return in_process.run(epoch, self.dataset, order, ranks, self._meter), start

        from distinput.torch.shipped import Shipped  # which imports Ray

        supply = Shipped(seed, shipments, self.num_workers, settings.presharded, self.persistent_workers)
        epoch = Epoch(settings, ranks.size, start, self._skipped, supply, name, shares)
        in_use = set[int]().union(*(each.jobs_in_use or () for each in terms))
        plan = lambda: epoch.deliveries(epoch.steps(self.dataset, order), self.dataset)  # noqa: E731
        return workers.run(plan, shipment, in_use), start

    def _start_workers(self, ranks: Ranks, terms: list[Terms]) -> Workers:
        if self._workers is None or any(each.jobs_in_use is None for each in terms):
            self.close()
            buffer_bytes = _PREFETCH_BYTES * (self.prefetch_factor or 1)
            self._workers = Workers(ranks, self.num_workers, self.timeout or _DEFAULT_TIMEOUT, buffer_bytes)
            weakref.finalize(self, self._workers.close_soon)
        return self._workers
