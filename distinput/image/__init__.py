"""Encoded images in, `uint8` arrays of height x width x RGB out. Needs the `image` extra."""

try:
    from distinput.image.crops import center_crop, decode, random_resized_crop
    from distinput.image.decoding import MAX_PIXELS
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Install distinput's `image` extra.", name=error.name) from error

__all__ = ["MAX_PIXELS", "center_crop", "decode", "random_resized_crop"]
