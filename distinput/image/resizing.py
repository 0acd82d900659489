"""Pillow's antialiased bilinear filter, which cykooz.resizer applies three times as fast as Pillow."""

from importlib.util import find_spec

import numpy as np
from PIL import Image

Box = tuple[float, float, float, float]  # left, top, width, height


def _by_cykooz(pixels: np.ndarray, box: Box, height: int, width: int) -> np.ndarray:
    # Each copy is freed once the next is made. Were all freed at the end, glibc would hand them back to the
    # kernel, and fault every page in again for the next image.
    rows, columns, _ = pixels.shape
    packed = pixels.tobytes()
    del pixels
    source = ImageData(columns, rows, PixelType.U8x3, packed)
    del packed
    target = ImageData(width, height, PixelType.U8x3)
    Resizer().resize(source, target, ResizeOptions(_BILINEAR, crop_box=CropBox(*box)))
    del source
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(height, width, 3)


def _by_pillow(pixels: np.ndarray, box: Box, height: int, width: int) -> np.ndarray:
    left, top, columns, rows = box
    corners = left, top, left + columns, top + rows
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR, corners))


if find_spec("cykooz_resizer"):
    from cykooz_resizer import CropBox, FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

    _BILINEAR = ResizeAlg.convolution(FilterType.bilinear)
    resize = _by_cykooz
else:  # It has no wheel for Linux on Arm.
    resize = _by_pillow
