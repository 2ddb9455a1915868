"""The cluster's machines, and which node goes to which."""

import logging
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import ray

from difffl.node.config.topology import Topology
from difffl.node.config.values import Address
from difffl.node.errors import Failure, Mistake

_SECONDS_TO_CONNECT = 10


@dataclass(frozen=True, order=True)
class Worker:
    """A machine of the cluster."""

    host: str
    id: str
    cpus: float
    has_gpu: bool


def connect(address: str) -> None:
    if address != "auto":
        try:
            head = Address.parse(address.removeprefix("ray://"))
        except ValueError:
            raise Mistake(f'--ray: "{address}" is not HOST:PORT, ray://HOST:PORT or auto') from None
        try:
            # Ray itself would keep trying for many minutes.
            socket.create_connection(head, _SECONDS_TO_CONNECT).close()
        except OSError as error:
            raise Failure(f"no Ray cluster answers at {address}: {error.strerror or error}") from None
    try:
        # What the nodes print stays in the workers' logs, since standard output is for the result.
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise Failure(f"cannot join the Ray cluster at {address}: {error}") from None


def living_workers() -> list[Worker]:
    """A machine that offers Ray no CPU, as a head often does, gets no nodes."""
    return sorted(
        Worker(each["NodeManagerAddress"], each["NodeID"], cpus, "GPU" in each["Resources"])
        for each in ray.nodes()
        if each["Alive"] and (cpus := each["Resources"].get("CPU"))
    )


def place(
    topology: Topology, ids: Sequence[str], workers: Sequence[Worker], load: Counter[Worker]
) -> dict[str, Worker]:
    """In proportion to the workers' CPUs. Nodes that are together in the file, often neighbours, stay together."""
    load = load.copy()
    placed: dict[str, Worker] = {}
    for needs_gpu in (True, False):
        group = [id for id in ids if _needs_gpu(topology, id) == needs_gpu]
        fitting = [worker for worker in workers if worker.has_gpu or not needs_gpu]
        if group and not fitting:
            raise Failure(f"the Ray cluster has no worker with a {'GPU' if needs_gpu else 'CPU'} for node {group[0]}")
        chosen = []
        for _ in group:
            chosen.append(min(fitting, key=lambda worker: (load[worker] + 1) / worker.cpus))
            load[chosen[-1]] += 1
        placed |= dict(zip(group, sorted(chosen), strict=True))
    return placed


def _needs_gpu(topology: Topology, id: str) -> bool:
    return topology.device(id).startswith("cuda")


def with_cluster_threads(topology: Topology) -> Topology:
    """`training.threads` filled in: the CPUs of the most crowded worker, shared out among its nodes."""
    load = Counter(place(topology, topology.running, living_workers(), Counter()).values())
    share = max(1, min(int(worker.cpus / nodes) for worker, nodes in load.items()))
    return topology.changed({"training": {"threads": topology.training.threads or share}})
