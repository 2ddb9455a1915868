"""Nodes as processes on this machine."""

import multiprocessing
import os
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import zmq

from difffl.launcher.backends.base import SECONDS_TO_SAVE, Backend, Run
from difffl.node.config.topology import Topology
from difffl.node.link.zmq.keys import Key
from difffl.node.link.zmq.transport import IpcTransport, OneMachineTransport, Transport
from difffl.node.runtime.process import long_lived
from difffl.node.runtime.signals import ignoring_ctrl_c
from difffl.node.storage.folder import NodeFolder

_LONGEST_TEMP_PATH = 60
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


@dataclass
class _Child:
    """A node's process, and the pipe on which it sends its error."""

    process: BaseProcess
    report: Connection
    error: str | None = None


class LocalBackend(Backend):
    """Starts, restarts and stops a process for each node."""

    def prepare(self, topology: Topology) -> None:
        self._is_cpu_only = {topology.device(id) for id in topology.running} == {"cpu"}
        with long_lived(), self._environment():
            from difffl.launcher.backends.local.child import can_fork
            from difffl.launcher.backends.local.preload import preload

            self._source = preload(topology)
            self._is_forking = self._is_cpu_only and can_fork()

    @property
    def active(self) -> Sequence[str]:
        return list(self._children)

    @contextmanager
    def start(self, run: Run) -> Iterator[None]:
        # The nodes see their end close when this process dies, however it dies.
        self._watchdog_line, self._watchdog_line_held = multiprocessing.Pipe(duplex=False)
        # Closing this one asks them to stop. On Windows, terminate() would leave them no time to save.
        self._stop_line, self._stop_line_held = multiprocessing.Pipe(duplex=False)
        with ExitStack() as held, _connected(run.topology) as (topology, transports):
            for line in (self._watchdog_line, self._watchdog_line_held, self._stop_line, self._stop_line_held):
                held.enter_context(line)
            self._run, self._transports = replace(run, topology=topology, folder=run.folder.absolute()), transports
            self._children: dict[str, _Child] = {}
            try:
                for id in transports:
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
                again, news = self.judge(NodeFolder(self._run.folder, id), status, child.error)
                if again:
                    self._start(id)
                if news:
                    yield news
        if time.monotonic() > self.kill_at:
            for child in self._children.values():
                child.process.kill()

    def stop(self, seconds: float = SECONDS_TO_SAVE) -> None:
        super().stop(seconds)
        self._stop_line_held.close()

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
        from difffl.launcher.backends.local.child import run_child, run_forked
        from difffl.node.runtime.lifecycle import Job

        report, reporting = multiprocessing.Pipe(duplex=False)
        job = Job(self._run.topology, self._run.identity, NodeFolder(self._run.folder, id), self._transports[id])
        arguments = job, self._watchdog_line, self._stop_line, reporting
        if self._is_forking:
            inherited = self._watchdog_line_held, self._stop_line_held
            forked = partial(run_forked, inherited, self._source)
            process: BaseProcess = multiprocessing.get_context("fork").Process(target=forked, args=arguments)
        else:
            process = multiprocessing.get_context("spawn").Process(target=partial(run_child, None), args=arguments)
        with reporting, self._environment(), nullcontext() if self._is_forking else ignoring_ctrl_c():
            process.start()
        self._children[id] = _Child(process, report)


@contextmanager
def _connected(topology: Topology) -> Iterator[tuple[Topology, dict[str, Transport]]]:
    if not zmq.has("ipc"):
        keys = {id: Key.new() for id in topology.running}
        addresses = dict(zip(keys, _free_addresses(len(keys)), strict=True))
        addressed = topology.changed({}, {id: {"address": addresses[id], "public_key": keys[id].public} for id in keys})
        yield addressed, {id: OneMachineTransport(key) for id, key in keys.items()}
        return
    # A socket's path holds about 100 bytes.
    parent = "/tmp" if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TEMP_PATH else None
    with tempfile.TemporaryDirectory(prefix="difffl-", dir=parent) as folder:
        yield topology, dict.fromkeys(topology.running, IpcTransport(Path(folder)))


def _free_addresses(count: int) -> list[str]:
    with ExitStack() as held:
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]
