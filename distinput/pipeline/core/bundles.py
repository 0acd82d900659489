"""A task's small parts as one, since each part costs every worker more than reading a short file does."""

from collections.abc import Iterator
from time import perf_counter
from typing import cast

from distinput.pipeline.core.blocks import Block, Concrete, join
from distinput.pipeline.core.exchange import Part

_BUNDLE_SECONDS = 0.02  # Parts that are slow to come must not hold up those before them.


def bundled(parts: Iterator[Part], most_bytes: int) -> Iterator[Part]:
    """Each of `parts` must have a block. A bundle's facts are the length and the facts of each."""
    held, nbytes, began = list[Part](), 0, perf_counter()
    for part in parts:
        held.append(part)
        nbytes += cast(Block, part.block).nbytes()
        if nbytes >= most_bytes or perf_counter() - began > _BUNDLE_SECONDS:
            yield from _joined(held)
            held, nbytes, began = [], 0, perf_counter()
    if held:
        yield from _joined(held)


def unbundled(bundles: Iterator[Part]) -> Iterator[Part]:
    for block, listing, *_ in bundles:
        stop = 0
        for length, facts in listing:
            start, stop = stop, stop + length
            yield Part(cast(Block, block).take(slice(start, stop)), facts)


def _joined(parts: list[Part]) -> Iterator[Part]:
    """One bundle, or one for each if the blocks are unlike."""
    blocks = [cast(Block, part.block) for part in parts]
    listing = [(len(block), part.facts) for block, part in zip(blocks, parts, strict=True)]
    if not any(block.failures() for block in blocks) and isinstance(block := join(blocks), Concrete):
        yield Part(block, listing, is_last=parts[-1].is_last)
    else:
        yield from (part._replace(facts=[entry]) for part, entry in zip(parts, listing, strict=True))
