"""`distinput.image` gives what Pillow and torchvision's geometry give, and refuses what is damaged."""

import io
import runpy
import struct
import subprocess
import sys
import zlib
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import distinput as di
from distinput.image import MAX_PIXELS, center_crop, crops, decode, random_resized_crop, resizing

pytestmark = pytest.mark.filterwarnings("error")
KINDS = {
    "jpeg": ("RGB", "JPEG", {}),
    "jpeg, full colour": ("RGB", "JPEG", {"subsampling": 0, "quality": 100}),
    "jpeg, progressive": ("RGB", "JPEG", {"progressive": True}),
    "jpeg, restarts": ("RGB", "JPEG", {"restart_marker_rows": 1}),
    "jpeg, untransformed": ("RGB", "JPEG", {"keep_rgb": True}),
    "jpeg, grey": ("L", "JPEG", {}),
    "jpeg, cmyk": ("CMYK", "JPEG", {}),
    "png, alpha": ("RGBA", "PNG", {}),
    "png, grey and alpha": ("LA", "PNG", {}),
    "png, palette": ("P", "PNG", {}),
    "png, one bit": ("1", "PNG", {}),
    "webp": ("RGB", "WEBP", {}),
    "webp, alpha": ("RGBA", "WEBP", {"lossless": True}),
    "gif": ("P", "GIF", {}),
    "bmp": ("RGB", "BMP", {}),
}
sides, sizes = st.integers(1, 150), st.tuples(st.integers(1, 60), st.integers(1, 60))
quickly = settings(max_examples=150, deadline=None, derandomize=True)


def encode(image, format="JPEG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@cache
def noise(height=75, width=100, kind="jpeg"):
    """Noise shows the least slip in geometry or antialiasing."""
    mode, format, options = KINDS[kind]
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    return encode(Image.fromarray(pixels).convert(mode), format, **options)


def by_pillow(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def assert_close(got, want, levels=3):
    want = np.asarray(want, int)
    assert got.shape == want.shape and got.dtype == np.uint8
    assert got.flags.writeable and got.flags.c_contiguous
    assert np.abs(got - want).mean() <= levels


def assert_random_crop_is_pillows(data, size, seed, scale=(0.08, 1)):
    image, rng = by_pillow(data), np.random.default_rng(seed)
    top, left, rows, columns = crops._random_box(image.height, image.width, rng, scale, (3 / 4, 4 / 3))
    assert 0 <= top < top + rows <= image.height and 0 <= left < left + columns <= image.width
    want = image.crop((left, top, left + columns, top + rows)).resize(size[::-1], Image.BILINEAR)
    assert_close(random_resized_crop(data, size, rng=np.random.default_rng(seed), scale=scale), want)


def middle(image, height, width):
    """Pillow fills what is outside the image with black."""
    left, top = (
        round((side - size) / 2) if side >= size else -((size - side) // 2)
        for side, size in zip(image.size, (width, height), strict=True)
    )
    return image.crop((left, top, left + width, top + height))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_file_gives_pillows_pixels(kind):
    data = noise(kind=kind)
    assert_close(decode(data), by_pillow(data), 0)
    assert_close(center_crop(data, 31), middle(by_pillow(data), 31, 31), 0)
    assert_close(
        center_crop(data, 8, resize=9), middle(by_pillow(data).resize((12, 9), Image.BILINEAR), 8, 8)
    )


@quickly
@given(sides, sides, st.sampled_from([*KINDS]), sizes, st.none() | st.integers(1, 40) | sizes)
def test_a_centre_crop_is_pillows(height, width, kind, size, resize):
    image = by_pillow(data := noise(height, width, kind))
    if isinstance(resize, int):
        image = image.resize([resize * side // min(image.size) for side in image.size], Image.BILINEAR)
    elif resize:
        image = image.resize(resize[::-1], Image.BILINEAR)
    assert_close(center_crop(data, size, resize=resize), middle(image, *size))


@quickly
@given(sides, sides, st.sampled_from([*KINDS]), sizes, st.integers(0, 1000))
def test_a_random_crop_is_pillows(height, width, kind, size, seed):
    assert_random_crop_is_pillows(noise(height, width, kind), size, seed)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.parametrize("period", [3, 5, 9, 17])
def test_large_reductions_do_not_alias(mode, period):
    stripes = np.broadcast_to(np.arange(1001) % period < period / 2, (801, 1001))
    data = encode(Image.fromarray(stripes).convert(mode))
    for side in 200, 100, 49, 24:
        want = by_pillow(data).resize((side * 1001 // 801, side), Image.BILINEAR)
        assert_close(center_crop(data, side - 2, resize=side), middle(want, side - 2, side - 2))


@pytest.mark.parametrize("kind", ["jpeg", "jpeg, progressive", "jpeg, grey", "jpeg, cmyk", "bmp"])
@pytest.mark.parametrize("side", [30, 15, 8])
def test_large_reductions_keep_their_place(kind, side):
    mode, format, options = KINDS[kind]
    data = encode(by_pillow(noise(19, 23)).resize((323, 261)).convert(mode), format, **options)
    for seed in range(3):
        assert_random_crop_is_pillows(data, (side, side), seed, scale=(0.8, 1))
    want = by_pillow(data).resize((side, side), Image.BILINEAR)
    assert_close(center_crop(data, side, resize=(side, side)), want)


def test_pillow_resizes_where_cykooz_is_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "cykooz_resizer", None)
    monkeypatch.setattr(resizing, "resize", runpy.run_path(resizing.__file__)["resize"])
    for seed, size in enumerate([(1, 1), (9, 31), (120, 80)]):
        assert_random_crop_is_pillows(noise(), size, seed)
        want = middle(by_pillow(noise()).resize((53, 40), Image.BILINEAR), *size)
        assert_close(center_crop(noise(), size, resize=40), want, 0.1)


def test_random_boxes_cover_their_ranges_evenly():
    rng = np.random.default_rng(0)
    boxes = [crops._random_box(1000, 1000, rng, (0.1, 0.4), (0.5, 2)) for _ in range(4000)]
    top, left, rows, columns = np.array(boxes).T
    shares = (rows * columns / 1e6 - 0.1) / 0.3, (np.log2(columns / rows) + 1) / 2
    for share in *shares, top / (1000 - rows), left / (1000 - columns):
        assert np.allclose(np.quantile(share, [0, 0.25, 0.5, 0.75, 1]), [0, 0.25, 0.5, 0.75, 1], atol=0.03)
    assert crops._random_box(30, 1000, rng, (0.9, 1), (3 / 4, 4 / 3)) == (0, 480, 30, 40)
    assert crops._random_box(1000, 30, rng, (0.9, 1), (3 / 4, 4 / 3)) == (480, 0, 40, 30)


def test_half_of_the_crops_are_mirrored():
    mirrored = 0
    for seed in range(200):
        plain, got = (
            random_resized_crop(noise(), (10, 13), rng=np.random.default_rng(seed), flip=flip)
            for flip in (False, True)
        )
        mirrored += (flipped := not np.array_equal(got, plain))
        assert_close(got, plain[:, ::-1] if flipped else plain, 0)
    assert 75 < mirrored < 125


def test_files_as_cameras_and_editors_save_them():
    data = noise()
    thumbnail = b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0" + noise(20, 30)
    variants = [
        data[:2] + b"\xff\xe1" + struct.pack(">H", 2 + len(thumbnail)) + thumbnail + data[2:],
        data + b"\0" * 10,
        data + noise(20, 30),
        data[:-2] + b"\0" * 20 + data[-2:],
        data.replace(b"\xff\xc0", b"\xff\xff\xc0", 1),
        data.replace(b"\xff\xc0", b"\0\0\xff\xc0", 1),
        bytearray(data),
        memoryview(data),
        np.frombuffer(data, np.uint8),
    ]
    for variant in variants:
        assert_close(center_crop(variant, 40), center_crop(data, 40), 0)


@pytest.mark.parametrize("sampling", [0x12, 0x14, 0x31, 0x41, 0x42])
def test_rare_colour_samplings(sampling):
    data = bytearray(noise())
    data[data.index(b"\xff\xc0") + 11] = sampling
    assert_close(decode(data), by_pillow(data), 0)


def test_sixteen_bits_are_scaled_and_a_palettes_alpha_is_dropped():
    deep = encode(Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16)), "PNG")
    assert decode(deep).tolist() == [[[0] * 3, [128] * 3, [255] * 3]]
    palette = Image.open(io.BytesIO(noise(kind="png, palette")))
    assert_close(decode(encode(palette, "PNG", transparency=bytes(range(200)))), palette.convert("RGB"), 0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_cut_short_is_refused_even_if_the_crop_is_whole(kind):
    data = noise(kind=kind)
    for length in 0, 3, 30, len(data) // 2, len(data) * 9 // 10:
        with pytest.raises(ValueError, match="damaged"):
            center_crop(data[:length], 2)


@pytest.mark.parametrize("kind", ["jpeg", "jpeg, progressive", "jpeg, restarts"])
def test_a_jpeg_cut_at_any_byte_is_refused_or_whole(kind):
    data = noise(24, 16, kind)
    for length in range(len(data)):
        try:
            crop = center_crop(data[:length], 2)
        except ValueError:
            continue
        assert length >= len(data) - 2  # Only the end marker may be missing.
        assert_close(crop, center_crop(data, 2), 0)


@quickly
@given(st.sampled_from([*KINDS]), st.integers(0, 700), st.binary(min_size=1, max_size=4))
def test_overwritten_bytes_give_an_image_or_a_value_error(kind, at, junk):
    data = bytearray(noise(24, 32, kind))
    data[at : at + len(junk)] = junk
    try:
        crop = center_crop(data, 8, resize=8)
    except ValueError:
        return
    assert crop.shape == (8, 8, 3)


@pytest.mark.parametrize("kind", ["jpeg", "jpeg, progressive"])
def test_a_warning_of_the_decoder_hides_no_error(kind):
    data = bytearray(noise(kind=kind))
    data[data.index(b"JFIF") + 5] = 9  # an unknown version
    assert_close(center_crop(data, 10), center_crop(noise(kind=kind), 10), 0)
    data[data.rindex(b"\xff\xda") + 6] = 0x33  # Huffman tables that the file lacks
    for version in 9, 1:
        data[data.index(b"JFIF") + 5] = version
        with pytest.raises(ValueError, match="damaged"):
            center_crop(data, 10)


def test_a_damaged_image_is_one_bad_record():
    files = di.Dataset.from_sequence([noise(), noise()[:900], b"<html>", noise(kind="webp")])
    images = files.map(decode)
    with pytest.raises(di.DataError, match="damaged"):
        list(images)
    iterator = iter(images.ignore_errors())
    assert len(list(iterator)) == 2 and iterator.skipped == 2


@pytest.mark.parametrize("side", [9000, 10_000, 60_000])
def test_a_decompression_bomb_is_refused_by_its_header(side):
    jpeg, png = bytearray(noise()), bytearray(noise(kind="png, alpha"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, side, side)
    struct.pack_into(">II", png, 16, side, side)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    for data in jpeg, jpeg + b"\0", png:
        with pytest.raises(ValueError, match=f"limit of {MAX_PIXELS:,} pixels"):
            center_crop(data, 8)


def test_bad_arguments_are_named():
    rng = np.random.default_rng(0)
    for data in "cat.jpg", None, np.zeros((8, 8, 3), np.uint8), np.array([noise()], object):
        with pytest.raises(TypeError, match="bytes of one image"):
            decode(data)
    for name, value in ("size", 0), ("size", (1, 2, 3)), ("scale", (1, 0.5)), ("ratio", (0, 1)):
        with pytest.raises(ValueError, match=name):
            random_resized_crop(noise(), **{"size": 8, name: value}, rng=rng)
    with pytest.raises(TypeError, match="resize"):
        center_crop(noise(), 8, resize=0.5)


def test_threads_give_the_same_crops():
    files = di.Dataset.from_sequence([noise(kind=kind) for kind in KINDS] * 3)
    alone, threaded = (
        list(files.random_map(lambda data, rng: random_resized_crop(data, 16, rng=rng), 0, threads))
        for threads in (None, 4)
    )
    np.testing.assert_array_equal(alone, threaded)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_the_decoders_load_on_first_use_and_start_no_threads():
    program = """
import os, sys, distinput as di
assert not {"PIL", "simplejpeg", "cykooz_resizer"} & set(sys.modules)
before = os.listdir("/proc/self/task")
di.image.center_crop(sys.stdin.buffer.read(), 800, resize=800)
assert os.listdir("/proc/self/task") == before
"""
    subprocess.run([sys.executable, "-c", program], input=noise(1000, 1000), check=True)
