"""Encoded images whose size is known from the header, and whose pixels are decoded on request."""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import simplejpeg
from PIL import Image, UnidentifiedImageError

MAX_PIXELS = 80_000_000

Encoded = bytes | bytearray | memoryview | np.ndarray

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_START_OF_IMAGE, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_FRAME_MARKERS = (0xFFC0, 0xFFC1)  # baseline and extended, but not progressive
_SCAN_MARKER, _ALL_FREQUENCIES = 0xFFDA, bytes([0, 63, 0])
_FRAME = struct.Struct(">HHBHHB")  # marker, length, bits, height, width, channels
_TOO_LARGE = f"over the limit of {MAX_PIXELS:,} pixels, and may be a decompression bomb"


class AnyImage:
    """An image in any of the formats, decoded by Pillow."""

    def __init__(self, data: bytes):
        with _refusing_damage():
            self._image = Image.open(io.BytesIO(data), formats=_FORMATS)
        self.width, self.height = self._image.size

    def pixels(self, rows: int, reduction: int) -> tuple[np.ndarray, int]:
        """At least the top `rows` rows, and the factor by which they were reduced: `reduction` at most."""
        image: Image.Image = self._image
        factor = 1
        with _refusing_damage():
            if draft := image.draft(None, (self.width // reduction, self.height // reduction)):
                factor = round(self.width / draft[1][2])
            if image.mode == "I;16":  # Pillow would clip it to white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image.load()
            image.info.pop("transparency", None)  # Alpha is dropped, so Pillow need not warn of it.
            return np.array(image if image.mode == "RGB" else image.convert("RGB")), factor


class PlainJpeg:
    """A whole grey or colour JPEG of one scan, whose decoding can stop at any row."""

    def __init__(self, data: bytes, frame_at: int):
        self._data, self._height_at = data, frame_at + 5
        self.height, self.width = _FRAME.unpack_from(data, frame_at)[3:5]

    def pixels(self, rows: int, reduction: int) -> tuple[np.ndarray, int]:
        # The decoder stops at the height that the header gives. Colour is interpolated from the row below.
        rows = min(rows + 2 * reduction, self.height)
        top = bytearray(self._data)
        struct.pack_into(">H", top, self._height_at, rows)
        width, height = math.ceil(self.width / reduction), math.ceil(rows / reduction)
        try:
            # The rows left over draw a warning. An earlier warning would hide an error, so none is let pass.
            simplejpeg.decode_jpeg_header(top, strict=True)
            return simplejpeg.decode_jpeg(top, min_width=width, min_height=height, strict=False), reduction
        except (ValueError, KeyError):  # Pillow reads some rare layouts that simplejpeg has no name for.
            return AnyImage(self._data).pixels(rows, reduction)


def open_image(data: Encoded) -> AnyImage | PlainJpeg:
    if not isinstance(data, bytes):
        if not isinstance(data, Encoded) or np.ndim(data) != 1 or np.asarray(data).itemsize != 1:
            raise TypeError(f"data must be the bytes of one image file, not {type(data).__name__}.")
        data = bytes(data)
    frame_at = _plain_frame(data)
    image = AnyImage(data) if frame_at is None else PlainJpeg(data, frame_at)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"The image of {image.width} x {image.height} is {_TOO_LARGE}.")
    return image


def _plain_frame(data: bytes) -> int | None:
    """Where a plain JPEG's frame header is. A file that may have been cut short is not plain."""
    if not (data.startswith(_START_OF_IMAGE) and data.endswith(_END_OF_IMAGE)):
        return None
    at, frame_at, frame_channels = len(_START_OF_IMAGE), None, 0
    while at + _FRAME.size <= len(data):
        marker, length, bits, height, width, channels = _FRAME.unpack_from(data, at)
        end = at + 2 + length
        if marker == _SCAN_MARKER:
            is_only_scan = data[at + 4] == frame_channels and data.endswith(_ALL_FREQUENCIES, at, end)
            return frame_at if is_only_scan else None
        if marker in _FRAME_MARKERS and bits == 8 and height and width and channels in (1, 3):
            frame_at, frame_channels = at, channels
        elif not 0xFFC0 <= marker < 0xFFFF:
            break
        at = end
    return None


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ValueError("This is no JPEG, PNG, WebP, GIF or BMP image, or its header is damaged.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ValueError(f"The image is {_TOO_LARGE}.") from error
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError(f"The image is damaged: {error}") from error
