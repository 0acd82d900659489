"""Encoded images whose size is known from the header, and whose pixels are decoded on request."""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import simplejpeg
from PIL import Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

MAX_PIXELS = 80_000_000

Encoded = bytes | bytearray | memoryview | np.ndarray

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_START_OF_IMAGE, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2)  # baseline, extended and progressive
_SCAN_MARKER, _ALL_FREQUENCIES = 0xFFDA, bytes([0, 63, 0])
_FRAME = struct.Struct(">HHBHHB")  # marker, length, bits, height, width, channels
_JPEG_REDUCTIONS = (4, 2)  # At 8 the decoder only averages blocks, which aliases more.
_TOO_LARGE = f"over the limit of {MAX_PIXELS:,} pixels, and may be a decompression bomb"


class AnyImage:
    """An image in any of the formats, decoded by Pillow."""

    def __init__(self, data: bytes):
        with _refusing_damage():
            self._image = Image.open(io.BytesIO(data), formats=_FORMATS)
        self.width, self.height = self._image.size
        self.reductions = _JPEG_REDUCTIONS if isinstance(self._image, JpegImageFile) else ()

    def pixels(self, rows: slice, columns: slice, reduction: int) -> np.ndarray:
        """A part of the image, after a reduction by 1 or by one of `reductions`."""
        image: Image.Image = self._image
        with _refusing_damage():
            image.draft(None, (self.width // reduction, self.height // reduction))
            image = image.crop((columns.start, rows.start, columns.stop, rows.stop))
            if image.mode == "I;16":  # Pillow would clip it to white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image.info.pop("transparency", None)  # Alpha is dropped, so Pillow need not warn of it.
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


class Jpeg:
    """A grey or colour JPEG, decoded by simplejpeg. With `can_stop`, the decoding can end at any row."""

    reductions = _JPEG_REDUCTIONS

    def __init__(self, data: bytes, frame_at: int, can_stop: bool):
        self._data, self._height_at, self._can_stop = data, frame_at + 5, can_stop
        self.height, self.width = _FRAME.unpack_from(data, frame_at)[3:5]

    def pixels(self, rows: slice, columns: slice, reduction: int) -> np.ndarray:
        try:
            return self._top(rows.stop, reduction)[rows, columns]
        except ValueError, KeyError:  # Pillow lets harmless flaws pass, and reads some rare layouts.
            return AnyImage(self._data).pixels(rows, columns, reduction)

    def _top(self, rows: int, reduction: int) -> np.ndarray:
        """At least the top `rows` rows of the reduced image."""
        width, height = math.ceil(self.width / reduction), math.ceil(self.height / reduction)
        rows += 2  # Colour is interpolated from the row below.
        if not self._can_stop or rows >= height:
            return simplejpeg.decode_jpeg(self._data, min_width=width, min_height=height, strict=True)
        # The decoder stops at the height that the header gives.
        top = bytearray(self._data)
        struct.pack_into(">H", top, self._height_at, rows * reduction)
        # The rows left over draw a warning. An earlier warning would hide an error, so none is let pass.
        simplejpeg.decode_jpeg_header(top, strict=True)
        return simplejpeg.decode_jpeg(top, min_width=width, min_height=rows, strict=False)


def open_image(data: Encoded) -> AnyImage | Jpeg:
    if not isinstance(data, bytes):
        if not isinstance(data, Encoded) or np.ndim(data) != 1 or np.asarray(data).itemsize != 1:
            raise TypeError(f"data must be the bytes of one image file, not {type(data).__name__}.")
        data = bytes(data)
    image = _open_jpeg(data) or AnyImage(data)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"The image of {image.width} x {image.height} is {_TOO_LARGE}.")
    return image


def _open_jpeg(data: bytes) -> Jpeg | None:
    if not data.startswith(_START_OF_IMAGE):
        return None
    at, frame_at, frame_channels = len(_START_OF_IMAGE), 0, 0
    while at + _FRAME.size <= len(data):
        marker, length, bits, height, width, channels = _FRAME.unpack_from(data, at)
        end = at + 2 + length
        if marker == _SCAN_MARKER and frame_at:
            is_only_scan = data[at + 4] == frame_channels and data.endswith(_ALL_FREQUENCIES, at, end)
            # A file that may have been cut short is decoded to its end, to find that out.
            return Jpeg(data, frame_at, can_stop=is_only_scan and data.endswith(_END_OF_IMAGE))
        if marker in _FRAME_MARKERS and bits == 8 and height and width and channels in (1, 3):
            frame_at, frame_channels = at, channels
        elif marker == _SCAN_MARKER or not 0xFFC0 <= marker < 0xFFFF:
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
