"""Which part of an image is kept, as torchvision chooses it, and the resampling of that part."""

import math
from typing import Any, NamedTuple

import numpy as np

from distinput.errors import check_int
from distinput.image import resizing
from distinput.image.decoding import AnyImage, Encoded, Jpeg, open_image

Size = int | tuple[int, int]

_ATTEMPTS = 10
# A JPEG is decoded at a reduced scale only if the filter still has this much reducing to do, as the
# decoder's own reduction aliases.
_FILTER_REDUCTION = 4
_BLOCK = 8  # The decoder's scale is asked for by a size, which is ambiguous below a block.


class _Span(NamedTuple):
    """Along one axis: `start` to `stop` become `size` pixels, by a filter that sees `margin` beyond them."""

    start: float
    stop: float
    size: int
    margin: float = 0

    def seen(self, factor: int, length: int) -> slice:
        """The pixels that the filter sees, once an image of `length` is reduced by `factor`."""
        first = max(math.floor((self.start - self.margin) / factor), 0)
        return slice(first, math.ceil(min(self.stop + self.margin, length) / factor))

    def within(self, seen: slice, factor: int) -> tuple[float, float]:
        """The start and the length, in the pixels that are `seen`."""
        start = self.start / factor - seen.start
        return start, min(self.stop / factor, seen.stop) - seen.start - start


def decode(data: Encoded) -> np.ndarray:
    """The whole image."""
    image = open_image(data)
    return np.require(image.pixels(slice(0, image.height), slice(0, image.width), 1), requirements="W")


def center_crop(data: Encoded, size: Size, *, resize: Size | None = None) -> np.ndarray:
    """The middle of the image, after its shorter side is brought to `resize`. Black fills what it lacks.

    `size` and `resize` may each be a (height, width).
    """
    height, width = _check_size("size", size)
    image = open_image(data)
    resized = image.height, image.width
    if resize is not None:
        shorter, sides = min(resized), _check_size("resize", resize)
        resized = (
            sides
            if np.ndim(resize)
            else (sides[0] * image.height // shorter, sides[1] * image.width // shorter)
        )
    crop = _resample(
        image, _middle(image.height, resized[0], height), _middle(image.width, resized[1], width)
    )
    if crop.shape[:2] == (height, width):
        return crop.copy()
    lacking = height - crop.shape[0], width - crop.shape[1], 0
    return np.pad(crop, [(gap // 2, gap - gap // 2) for gap in lacking])


def random_resized_crop(
    data: Encoded,
    size: Size,
    *,
    rng: np.random.Generator,
    scale: tuple[float, float] = (0.08, 1),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    flip: bool = False,
) -> np.ndarray:
    """A random box with `scale` of the area and a width over height within `ratio`, resized to `size`.

    With `flip`, half of the results are mirrored.
    """
    height, width = _check_size("size", size)
    _check_range("scale", scale)
    _check_range("ratio", ratio)
    image = open_image(data)
    top, left, rows, columns = _random_box(image.height, image.width, rng, scale, ratio)
    crop = _resample(image, _Span(top, top + rows, height), _Span(left, left + columns, width))
    return _mirrored(crop) if flip and rng.random() < 0.5 else crop.copy()


def _middle(length: int, resized: int, size: int) -> _Span:
    size, step = min(size, resized), length / resized
    start = round((resized - size) / 2)
    return _Span(start * step, (start + size) * step, size, margin=max(step, 1))


def _random_box(
    height: int, width: int, rng: np.random.Generator, scale: tuple[float, float], ratio: tuple[float, float]
) -> tuple[int, int, int, int]:
    """Top, left, rows and columns. If no attempt fits, the largest box in the middle that `ratio` allows."""
    for _ in range(_ATTEMPTS):
        share, shape, down, across = rng.random(4).tolist()
        area = height * width * (scale[0] + share * (scale[1] - scale[0]))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** shape
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return int(down * (height - rows + 1)), int(across * (width - columns + 1)), rows, columns
    rows, columns = min(height, round(width / ratio[0]) or 1), min(width, round(height * ratio[1]) or 1)
    return (height - rows) // 2, (width - columns) // 2, rows, columns


def _resample(image: AnyImage | Jpeg, down: _Span, across: _Span) -> np.ndarray:
    """A read-only array, for which as little is decoded as the format allows."""
    spare = min((span.stop - span.start) / max(span.size, _BLOCK) for span in (down, across))
    factor = next((each for each in image.reductions if spare >= each * _FILTER_REDUCTION), 1)
    rows, columns = down.seen(factor, image.height), across.seen(factor, image.width)
    (top, height), (left, width) = down.within(rows, factor), across.within(columns, factor)
    box = left, top, width, height
    return resizing.resize(image.pixels(rows, columns, factor), box, down.size, across.size)


def _mirrored(pixels: np.ndarray) -> np.ndarray:
    mirrored = np.empty_like(pixels)
    for channel in range(3):  # NumPy is several times as slow if it copies three bytes at a time.
        mirrored[..., channel] = pixels[:, ::-1, channel]
    return mirrored


def _check_size(name: str, size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"{name} must be a number or a (height, width), not {size!r}.")
    return check_int(name, sides[0], minimum=1), check_int(name, sides[1], minimum=1)


def _check_range(name: str, bounds: tuple[float, float]) -> None:
    if len(bounds) != 2 or not 0 < bounds[0] <= bounds[1] < math.inf:
        raise ValueError(f"{name} must be a (least, most) above zero, not {bounds!r}.")
