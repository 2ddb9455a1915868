"""A folder of images, with a subfolder for each class."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from difffl.node.common.files import entries, files_below
from difffl.node.config.sections import label_key
from difffl.node.data.pixels import DEFAULT_IMAGE_SIZE, load_image
from difffl.node.data.pool import Needs, Pool, decoded
from difffl.node.errors import Mistake, listing, suggestion

log = logging.getLogger(__name__)

_KINDS = {"AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TGA", "TIFF", "WEBP"}


def read(folder: Path, needs: Needs) -> Pool:
    try:
        return _read(folder, needs)
    except OSError as error:
        raise Mistake(f"{error.filename}: {error.strerror}") from None


def _read(folder: Path, needs: Needs) -> Pool:
    from PIL import Image

    labels, size = needs.labels, needs.image_size or DEFAULT_IMAGE_SIZE
    subfolders = [Path(each) for each in entries(folder) if each.is_dir()]
    if not subfolders:
        raise Mistake(f"{folder} has no subfolders; put the images of each class in one, such as {folder / 'cat'}")
    if labels is None:
        here = listing(f'"{each.name}"' for each in subfolders)
        raise Mistake(f"image folders need data.labels, the classes of the whole network; {folder} has [{here}]")
    numbers = {label_key(name): number for number, name in enumerate(labels)}
    readable = {suffix for suffix, kind in Image.registered_extensions().items() if kind in _KINDS}
    files, classes = [], []
    skipped = [Path(each) for each in entries(folder) if not each.is_dir()]
    for subfolder in subfolders:
        if label_key(subfolder.name) not in numbers:
            raise Mistake(f'{subfolder}: "{subfolder.name}" is not in data.labels{_hint(subfolder.name, labels)}')
        for file in (Path(path) for _, path in files_below(subfolder)):
            if file.suffix.lower() in readable:
                files.append(file)
                classes.append(numbers[label_key(subfolder.name)])
            else:
                skipped.append(file)
    if skipped:
        log.warning(
            "left out, as outside a class's folder or not of a known image format: %s", listing(skipped, most=3)
        )
    if not files:
        raise Mistake(f"{folder} holds no images")
    targets = np.array(classes, np.int64)
    return Pool(targets, partial(decoded, partial(_load, files, size), targets))


def _hint(name: str, labels: Sequence[str]) -> str:
    if name.lower() in ("train", "test", "val", "valid", "validation"):
        return '; point data.source at the training part, as in "data/{id}/train", and data.test at the test part'
    if all(map(str.isdecimal, labels)) and not name.isdecimal():
        return "; give data.labels as the list of the subfolders' names"
    return suggestion(name, labels)


def _load(files: list[Path], size: int, index: int) -> Tensor:
    return load_image(files[index], size)
