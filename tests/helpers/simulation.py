"""The real Exchange on a simulated network and clock."""

import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from difffl.node.config.sections import Link
from difffl.node.errors import Mistake, Stranded
from difffl.node.link.protocol.exchange import Exchange, Plan
from difffl.node.link.protocol.messages import Hello, Snapshot
from difffl.node.link.protocol.states import State

# A deadline this long never ends a wait, so a deadlock cannot hide behind it.
LIMITS = Link(timeout=8, join_timeout=150, deadline=10**7)
TURN = 0.5


@dataclass(eq=False)
class Connection:
    """From a publisher to a subscriber: in order, until it breaks."""

    publisher: "Process"
    subscriber: "Process"
    last_heard: float
    free_at: float = 0
    is_broken: bool = False
    is_clogged: bool = False


@dataclass(eq=False)
class Process:
    id: str
    exchange: Exchange
    previous: Snapshot | None
    is_alive: bool = True
    incoming: dict = field(default_factory=dict)
    outgoing: dict = field(default_factory=dict)
    published: Snapshot | None = None
    outcomes: list = field(default_factory=list)


class Simulation:
    def __init__(self, graph, rounds, seed=0, limits=LIMITS):
        self.graph = {str(node): [str(other) for other in graph[node]] for node in graph}
        self.rounds, self.limits, self.rng = rounds, limits, random.Random(seed)
        self.now, self._events, self._order = 0.0, [], itertools.count()
        self.work = dict.fromkeys(self.graph, 0.3)
        """Each node's longest round."""
        self.delay = 0.1
        self.handshake = {}
        """The handshake of each node whose settings differ."""
        self.cuts = []
        self.narrow = []
        """The (sender, receiver) pairs between which a snapshot never ends, and holds up all that follows it."""
        self.snapshots_sent = Counter()
        self.processes, self.checkpoints, self.endings = {}, {}, {}
        self.lives = []
        self.history = {id: [] for id in self.graph}

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def run(self, until=lambda: False, limit=3000):
        while self._events and not until():
            self.now, _, action, arguments = heapq.heappop(self._events)
            assert self.now < limit, {
                id: (each.exchange.round, each.exchange.awaited(self.now)) for id, each in self.alive
            }
            action(*arguments)

    @property
    def alive(self):
        return [(id, process) for id, process in self.processes.items() if process.is_alive]

    def round_of(self, id):
        return self.processes[id].exchange.round

    # What can happen.

    def start(self, *ids):
        for id in ids or self.graph:
            if id not in dict(self.alive) and id not in self.endings:
                round, previous = self.checkpoints.get(id, (1, None))
                plan = Plan(self.graph[id], self.handshake.get(id, {}), self.rounds, self.limits, len(self.graph))
                self.processes[id] = Process(id, Exchange(plan, round, previous, self.now), previous)
                self.lives.append(self.processes[id])
                self._tick(self.processes[id])

    def save(self, id):
        if process := self.processes.get(id):
            self.checkpoints[id] = (process.exchange.round, process.previous)

    def kill(self, id):
        if process := self.processes.get(id):
            process.is_alive = False

    def cut(self, side):
        self.cuts.append(set(side))

    def heal(self, side):
        self.cuts.remove(set(side))

    def lose_connection(self, id):
        if (process := self.processes.get(id)) and process.incoming:
            self.rng.choice(list(process.incoming.values())).is_broken = True

    def garble(self, id):
        if (process := self.processes.get(id)) and process.is_alive:
            process.exchange.garbled(self.rng.choice(self.graph[id]), None, "noise")

    # The I/O thread and the training loop.

    def _tick(self, process):
        if not process.is_alive:
            return
        for other in self.graph[process.id]:
            connection = process.incoming.get(other)
            if connection and self.now - connection.last_heard < self.limits.timeout / 2:
                continue
            if connection:
                connection.is_broken = True
            if (publisher := self.processes.get(other)) and publisher.is_alive:
                connection = process.incoming[other] = Connection(publisher, process, self.now)
                self.at(self.now + self.rng.uniform(0, self.delay), self._subscribe, connection)
        self._advance(process)
        self.at(self.now + TURN, self._tick, process)

    def _passes(self, connection):
        ends = connection.publisher.id, connection.subscriber.id
        connection.is_broken |= any((ends[0] in side) != (ends[1] in side) for side in self.cuts)
        return not connection.is_broken

    def _subscribe(self, connection):
        if self._passes(connection) and connection.publisher.is_alive:
            connection.publisher.outgoing[connection.subscriber.id] = connection
            connection.publisher.exchange.subscribed(connection.subscriber.id, self.now)
            self._advance(connection.publisher)

    def _deliver(self, connection, message):
        if self._passes(connection) and (process := connection.subscriber).is_alive:
            connection.last_heard, sender = self.now, connection.publisher.id
            if isinstance(message.attached, Hello):
                process.exchange.greeted(sender, message.attached)
            snapshot = message.attached if isinstance(message.attached, Snapshot) else None
            process.exchange.heard(sender, message.status, snapshot, self.now)
            self._advance(process)

    def _advance(self, process):
        try:
            sends, outcome = process.exchange.advance(self.now)
        except Stranded:
            self._end(process, "stranded")
            return
        except Mistake as mistake:
            self._end(process, str(mistake))
            return
        for message in sends:
            connection = process.outgoing[message.to]
            if isinstance(message.attached, Snapshot):
                self.snapshots_sent[process.id, message.to] += 1
                connection.is_clogged |= (process.id, message.to) in self.narrow
            if connection.is_clogged:
                continue
            connection.free_at = max(connection.free_at, self.now + self.rng.uniform(0, self.delay))
            self.at(connection.free_at, self._deliver, connection, message)
        if not outcome:
            return
        if process.exchange.state is State.DONE:
            self._end(process, "done")
            return
        if outcome.heard or outcome.missing:
            process.outcomes.append(outcome)
            self.history[process.id].append(outcome)
            process.previous = None if outcome.is_catching_up else process.published
        self.at(self.now + self.rng.uniform(0.5, 1) * self.work[process.id], self._finish_work, process)

    def _finish_work(self, process):
        if not process.is_alive:
            return
        if (round := process.exchange.round) > self.rounds:
            self.save(process.id)
            process.exchange.leave(self.now)
        else:
            process.published = Snapshot(round, 1, 0.1, np.array([round, int(process.id)], np.float32))
            process.exchange.publish(process.published, self.now)
        self._advance(process)

    def _end(self, process, how):
        process.is_alive, self.endings[process.id] = False, how
