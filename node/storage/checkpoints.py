"""A node's latest checkpoint, and the one before it in case that is damaged."""

import logging
from pathlib import Path
from typing import Any

from difffl.node.common.files import replacing, writing
from difffl.node.errors import Failure
from difffl.node.storage.folder import LATEST, PREVIOUS, NodeFolder
from difffl.node.storage.record import Record
from difffl.node.storage.tensors import Damaged, read_tree, write_tree

log = logging.getLogger(__name__)

FORMAT = 2
"""Format 1 has no record in its header, and its state lacks `metrics`, `steps`, `as_made` and `trainable`."""


def save_checkpoint(folder: NodeFolder, state: dict[str, Any], record: Record, file: Path | None = None) -> None:
    """The latest, unless `file` is given. The record goes into the header, from where it can replace a lost one."""
    with replacing(file or folder / LATEST, keep_as=None if file else folder / PREVIOUS) as draft:
        write_tree(draft, state, FORMAT, {"record": record.model_dump_json()})


def go_back_to(folder: NodeFolder, round: int) -> None:
    """Makes the checkpoint that was kept from that round the latest, if there is one."""
    if (kept := folder.checkpoint_after(round)).exists():
        with writing(folder / LATEST):
            (folder / PREVIOUS).unlink(missing_ok=True)
            kept.replace(folder / LATEST)


def drop_kept_checkpoints(folder: NodeFolder) -> None:
    with writing(folder.path):
        for file in folder.path.glob(folder.checkpoint_after("*").name):
            file.unlink()


def load_checkpoint(folder: NodeFolder) -> dict[str, Any] | None:
    damage = {}
    for file in (folder / LATEST, folder / PREVIOUS):
        if not file.exists():
            continue
        try:
            state: dict[str, Any] = read_tree(file, FORMAT)
        except Damaged as error:
            damage[file] = f"{file} is damaged: {error}"
            continue
        for damaged, problem in damage.items():
            log.warning("%s; continuing from the checkpoint before it", problem)
            with writing(damaged):
                damaged.replace(damaged.with_suffix(".damaged"))  # Or the next save would keep it as the previous one.
        return state
    if damage:
        remedy = "Restore it, or delete it to start afresh and catch up from the neighbours"
        raise Failure(f"{'; '.join(damage.values())}. {remedy}")
    return None
