"""DataLoader processes that end with their node, at once."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from torch.utils.data import DataLoader


def read_by_workers(source: Any, keys: Iterable[Any], workers: int, seed: int) -> Iterator[Any]:
    """`source[key]` for each key, in order."""
    dismissal, dismiss = multiprocessing.Pipe(duplex=False)
    loader = DataLoader(
        source,
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        worker_init_fn=partial(_start_worker, dismissal),
        generator=torch.Generator().manual_seed(seed),
        # A spawned node would spawn its workers too, and each would import torch anew for every test.
        multiprocessing_context="fork" if sys.platform == "linux" else None,
    )
    with dismissal, dismiss:
        batches = iter(loader)
        try:
            yield from batches
        finally:
            dismiss.send_bytes(b"")  # Left to itself, torch waits up to five seconds for each.


def _start_worker(dismissal: Connection, _number: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The node needs them until it has finished its step and saved.
    node = multiprocessing.parent_process()
    assert node

    def watch() -> None:
        wait([dismissal, node.sentinel])
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
