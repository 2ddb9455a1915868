"""Nodes as processes on this machine."""

import multiprocessing
import os
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
import zmq

from difffl.launcher.backends.base import Supervisor
from difffl.launcher.backends.local.child import run_child
from difffl.launcher.backends.local.preload import preload
from difffl.launcher.backends.local.scheduling import take_long_turns
from difffl.launcher.run.launching import Run
from difffl.node.config.topology import Topology
from difffl.node.errors import Failure
from difffl.node.link.zmq.keys import Key
from difffl.node.link.zmq.transport import IpcTransport, TcpTransport, Transport
from difffl.node.runtime.lifecycle import Job
from difffl.node.runtime.signals import ignoring_ctrl_c
from difffl.node.storage.folder import NodeFolder

_LONGEST_TEMP_PATH = 60
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


@dataclass
class _Child:
    process: BaseProcess
    report: Connection
    error: str | None = None


class LocalBackend:
    """Starts, restarts and stops a process for each node."""

    def __init__(self, topology: Topology, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        devices = {topology.node(id).device or topology.training.device for id in topology.running}
        self._is_cpu_only = devices == {"cpu"}
        with self._environment():
            self._source = preload(topology)
            self._is_forking = self._is_cpu_only and _can_fork()
        self._children: dict[str, _Child] = {}

    @property
    def failure(self) -> Failure | None:
        return self._supervisor.failure

    @property
    def active(self) -> Sequence[str]:
        return list(self._children)

    @contextmanager
    def start(self, run: Run) -> Iterator[None]:
        # The nodes see their end close when this process dies, however it dies.
        self._watchdog_line, self._watchdog_line_held = multiprocessing.Pipe(duplex=False)
        # Closing this one asks them to stop. On Windows, terminate() would leave them no time to save.
        self._stop_line, self._stop_line_held = multiprocessing.Pipe(duplex=False)
        with (
            self._watchdog_line,
            self._watchdog_line_held,
            self._stop_line,
            self._stop_line_held,
            _wired(run.topology) as (topology, transports),
        ):
            self._jobs = {
                id: Job(topology, run.identity, NodeFolder(run.folder.absolute(), id), transport)
                for id, transport in transports.items()
            }
            try:
                for id in self._jobs:
                    self._start(id)
                yield
            finally:
                for child in self._children.values():
                    child.process.kill()
                    child.process.join(10)

    def tend(self, seconds: float) -> Iterator[str]:
        children = self._children.values()
        reports = [child.report for child in children if not child.report.closed]
        ready = wait([*reports, *(child.process.sentinel for child in children)], seconds)
        for id, child in list(self._children.items()):
            status = child.process.exitcode
            if not child.report.closed and (child.report in ready or (status is not None and child.report.poll())):
                with child.report, suppress(EOFError, OSError):
                    child.error = child.report.recv_bytes().decode()
            if status is not None:
                del self._children[id]
                child.report.close()
                child.process.close()
                again, news = self._supervisor.judge(self._jobs[id].folder, status, child.error)
                if again:
                    self._start(id)
                if news:
                    yield news
        if self._supervisor.is_stopping:
            self._stop_all()

    def stop(self) -> None:
        self._supervisor.stop()
        self._stop_all()

    def _stop_all(self) -> None:
        self._stop_line_held.close()
        if time.monotonic() > self._supervisor.kill_at:
            for child in self._children.values():
                child.process.kill()

    @contextmanager
    def _environment(self) -> Iterator[None]:
        """A run on the CPU sees no GPU. Otherwise a mere step of Adam would open the GPU, in every node."""
        hides_gpus = self._is_cpu_only and _VISIBLE_GPUS not in os.environ
        if hides_gpus:
            os.environ[_VISIBLE_GPUS] = "-1"
        try:
            yield
        finally:
            if hides_gpus:
                os.environ.pop(_VISIBLE_GPUS, None)

    def _start(self, id: str) -> None:
        report, reporting = multiprocessing.Pipe(duplex=False)
        if self._is_forking:
            process: BaseProcess = multiprocessing.get_context("fork").Process(
                target=self._forked, args=(id, reporting)
            )
        else:
            arguments = (self._jobs[id], None, self._watchdog_line, self._stop_line, reporting)
            process = multiprocessing.get_context("spawn").Process(target=run_child, args=arguments)
        with reporting, self._environment(), nullcontext() if self._is_forking else ignoring_ctrl_c():
            process.start()
        self._children[id] = _Child(process, report)

    def _forked(self, id: str, report: Connection) -> None:
        self._watchdog_line_held.close()
        self._stop_line_held.close()
        take_long_turns(len(self._jobs), self._jobs[id].topology.link.timeout)
        run_child(self._jobs[id], self._source, self._watchdog_line, self._stop_line, report)


def _can_fork() -> bool:
    """Forking shares one import of torch and one copy of the data, but no thread or GPU driver survives it."""
    is_alone = threading.active_count() == 1 and torch.get_num_threads() == 1
    # Asking whether there is a GPU already starts its driver, and torch does not say whether anyone has asked.
    has_gpu = torch.accelerator.is_available() or torch.cuda.is_initialized()
    return sys.platform == "linux" and is_alone and not has_gpu and not os.environ.get("DIFFFL_SPAWN")


@contextmanager
def _wired(topology: Topology) -> Iterator[tuple[Topology, dict[str, Transport]]]:
    if not zmq.has("ipc"):
        keys = {id: Key.new() for id in topology.running}
        addresses = dict(zip(keys, _free_addresses(len(keys)), strict=True))
        wired = topology.changed({}, {id: {"address": addresses[id], "public_key": keys[id].public} for id in keys})
        yield wired, {id: TcpTransport(key, is_one_machine=True) for id, key in keys.items()}
        return
    # A socket's path holds about 100 bytes.
    parent = "/tmp" if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TEMP_PATH else None
    with tempfile.TemporaryDirectory(prefix="difffl-", dir=parent) as folder:
        yield topology, dict.fromkeys(topology.running, IpcTransport(Path(folder)))


def _free_addresses(count: int) -> list[str]:
    with ExitStack() as held:
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]
