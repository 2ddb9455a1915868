"""Nodes as actors on a Ray cluster."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from difffl.launcher.backends.base import Backend, Run
from difffl.launcher.backends.bundle import CodeBundle, common_root, note_code_folder
from difffl.launcher.backends.ray import mirror
from difffl.launcher.backends.ray.host import News, NodeHost, Order
from difffl.launcher.backends.ray.workers import Worker, living_workers, place
from difffl.node.errors import Failure
from difffl.node.link.zmq.keys import Key
from difffl.node.storage.folder import NodeFolder
from difffl.node.storage.record import Ending

_SECONDS_TO_ANSWER = 600
_DIED = -1


@dataclass
class _Placed:
    """A node's actor."""

    worker: Worker
    actor: Any
    visit: Any = None
    """The answer that it owes us. There is always exactly one."""
    asked_at: float = 0
    endpoint: str | None = None


class RayBackend(Backend):
    """Places an actor for each node, and mirrors its folder."""

    is_remote = True

    @property
    def active(self) -> Sequence[str]:
        return list(self._placed)

    @contextmanager
    def start(self, run: Run) -> Iterator[None]:
        topology = self._topology = run.topology
        self._placed: dict[str, _Placed] = {}
        # No CPU is reserved: all nodes must run at once, also when they outnumber the CPUs that are left.
        self._hosts: Any = ray.remote(num_cpus=0, max_restarts=0)(NodeHost)
        self._folders = {id: NodeFolder(run.folder, id) for id in topology.running}
        self._keys = {id: Key.new() for id in topology.running}
        nodes = {id: {"address": None, "public_key": key.public} for id, key in self._keys.items()}
        self._bundle = ray.put(CodeBundle.pack(topology, run.identity, common_root(topology), nodes))
        try:
            self._start(topology.running, living_workers())
            yield
        finally:
            for placed in self._placed.values():
                ray.kill(placed.actor)
            for folder in self._folders.values():
                note_code_folder(folder, str(topology.folder))

    def tend(self, seconds: float) -> Iterator[str]:
        visits = [placed.visit for placed in self._placed.values()]
        answered = set(ray.wait(visits, num_returns=len(visits), timeout=seconds)[0])
        for id, placed in list(self._placed.items()):
            if placed.visit in answered:
                outcome = self._hear(id, placed)
            elif time.monotonic() - placed.asked_at > _SECONDS_TO_ANSWER:
                outcome = _DIED, f"its worker, {placed.worker.host}, has not answered for {_SECONDS_TO_ANSWER} s"
            else:
                outcome = None
            if not outcome and time.monotonic() > self.kill_at:
                outcome = _DIED, None
            if outcome:
                yield from self._node_ended(id, *outcome)

    def _start(self, ids: Sequence[str], workers: Sequence[Worker]) -> None:
        load = Counter(placed.worker for placed in self._placed.values())
        for id, worker in place(self._topology, ids, workers, load).items():
            order = Order(id, self._keys[id], worker.host, mirror.whole(self._folders[id]), version("difffl"))
            there = self._hosts.options(scheduling_strategy=NodeAffinitySchedulingStrategy(worker.id, soft=False))
            self._placed[id] = _Placed(worker, there.remote(self._bundle, order))
            self._ask(id)

    def _ask(self, id: str) -> None:
        around = [(node, self._placed.get(node)) for node in self._topology.neighbours(id)]
        endpoints = {node: placed.endpoint for node, placed in around if placed and placed.endpoint}
        placed = self._placed[id]
        placed.visit = placed.actor.visit.remote(endpoints, self.is_stopping)
        placed.asked_at = time.monotonic()

    def _hear(self, id: str, placed: _Placed) -> tuple[int, str | None] | None:
        try:
            news: News = ray.get(placed.visit, timeout=_SECONDS_TO_ANSWER)
        except RayError as error:
            if getattr(error, "actor_init_failed", False) or isinstance(error, ray.exceptions.RayTaskError):
                need = "every worker needs difffl installed, and room in its temporary folder"
                return Ending.FAILED, f"it cannot run on {placed.worker.host}; {need}. Ray says:\n{error}"
            return _DIED, f"its process or its worker, {placed.worker.host}, was lost"
        mirror.apply(news.files, self._folders[id])
        placed.endpoint = news.endpoint
        if not news.outcome:
            self._ask(id)
        return news.outcome

    def _node_ended(self, id: str, status: int, error: str | None) -> Iterator[str]:
        placed = self._placed.pop(id)
        ray.kill(placed.actor)
        again, news = self.judge(self._folders[id], status, error)
        if news:
            yield news
        if again:
            workers = living_workers()
            try:
                # Ray may not know yet that the worker has gone, so any other comes first.
                self._start([id], [each for each in workers if each != placed.worker] or workers)
            except Failure as failure:
                self.judge(self._folders[id], Ending.FAILED, str(failure))
