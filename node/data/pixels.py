"""Images as standardised float32 tensors of shape (channels, height, width)."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from difffl.node.errors import Mistake

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULT_IMAGE_SIZE = 64
# By channel count: MNIST's mean and deviation, and ImageNet's, which pretrained models expect.
_STATISTICS = {1: ([0.1307], [0.3081]), 3: ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])}


# What EXIF's orientations 2 to 8 need, as Pillow's Image.Transpose numbers them.
_TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
_ORIENTATION, _BITS_PER_SAMPLE = 0x0112, 0x0102
_FEWEST_LEVELS = 64


def standardised(pixels: NDArray[np.uint8] | NDArray[np.float32]) -> Tensor:
    """From values of 0 to 255, of shape (..., height, width, 1 or 3)."""
    images = torch.tensor(pixels).movedim(-1, -3).to(torch.float32, memory_format=torch.contiguous_format)
    mean, deviation = (torch.tensor(each).view(-1, 1, 1) for each in _STATISTICS[pixels.shape[-1]])
    return images.div_(255).sub_(mean).div_(deviation)


def has_channels_last(shape: Sequence[int]) -> bool:
    """Of a batch of images: the last axis is too short for a width, or the two before it make a larger square."""
    return len(shape) == 4 and (shape[3] <= 4 < shape[1] or shape[1] == shape[2] > max(shape[3], 4))


def on_white(rgba: NDArray[np.uint8]) -> NDArray[np.uint8]:
    opacity = rgba[..., 3:] / np.float32(255)
    return (rgba[..., :3] * opacity + 255 * (1 - opacity)).round().astype(np.uint8)


def image_tensor(image: "Image", size: int | None, keep_grey: bool = False, white: int = 255) -> Tensor:
    """`white` is the highest value that a pixel can have."""
    from PIL import Image

    if white > 255:
        image = Image.fromarray(np.asarray(image, np.float32) * np.float32(255 / white))
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no known range; save it with 8 or 16 bits")
    else:
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if not (keep_grey and image.mode == "L"):
            image = image.convert("RGB")
    if size:
        image = image.resize((size, size), Image.Resampling.BILINEAR)
    pixels = np.atleast_3d(np.asarray(image))
    return standardised(pixels.repeat(3, axis=2) if white > 255 else pixels)


def load_image(path: str | PathLike[str], size: int = DEFAULT_IMAGE_SIZE) -> Tensor:
    """An image file as a model that trained on image folders takes it: float32, of shape (3, size, size)."""
    from PIL import Image

    try:
        with Image.open(path) as image:
            white = _white(image)
            if white == 255 and ";16" in str(image.tile[:1]) and np.asarray(image)[..., :3].max() < _FEWEST_LEVELS:
                problem = "only the upper 8 bits of 16-bit colour are read, and they hold next to nothing"
                raise ValueError(f"{problem}; scale it to the whole range")
            image.load()
            return image_tensor(_upright(image), size, white=white)
    except Exception as error:  # Pillow's readers raise errors of every kind on a damaged file.
        raise Mistake(f"{path}: cannot be read as an image: {error}") from None


def _white(image: "Image") -> int:
    """Only TIFF says that it uses fewer than 16 bits. Pillow itself stretches a PGM to 16."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return int(2 ** getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, [16])[0] - 1)
    return 255


def _upright(image: "Image") -> "Image":
    """Pillow's exif_transpose writes the other tags out again, and fails on odd ones."""
    from PIL import Image

    with suppress(SyntaxError, struct.error, ValueError, KeyError):  # Viewers also pass over what they cannot read.
        return image.transpose(Image.Transpose(_TURNS[image.getexif()[_ORIENTATION]]))
    return image
