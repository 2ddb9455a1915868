"""The main job's steps and tests with Flower's FedAvg: a server and one client process a node, on loopback.

It is set up in Flower's favour:

- `start_server` and `start_client` keep each client alive on one gRPC stream. They are deprecated, but a SuperNode
  polls for its messages and starts a process for each, and the simulation engine has no process for each client.
- Clients are forked after the imports, with one thread each, and share one copy of the test set.
- The server keeps only two clients a core at work, so that they do not push each other out of the cache.
- The model is one flat array, and SGD does without `torch.optim`.
- malloc keeps freed buffers, as in difffl. That saves time, for a few percent more memory.
- There is no TLS, no logging, no test loss and no checkpoint.

python flower_script.py TOPOLOGY.json MNIST_FOLDER [EPOCHS]
"""

# ruff: noqa: E402
import os

# Flower and numpy read these as they load.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", FLWR_TRACING_ENABLED="0")
os.environ.update(no_grpc_proxy="127.0.0.1", OPENBLAS_NUM_THREADS="1")

import ctypes
import gc
import json
import logging
import multiprocessing
import socket
import sys
import tempfile
from multiprocessing.synchronize import Event
from pathlib import Path
from statistics import fmean

gc.disable()

import numpy as np
import torch
from flwr.client import NumPyClient, start_client
from flwr.common import NDArrays, Parameters, ndarrays_to_parameters
from flwr.server import ClientManager, Server, ServerConfig, SimpleClientManager, start_server
from flwr.server.strategy import FedAvg
from gloo_script import BATCH, ROUNDS, SAMPLES, STEP, read, tensors
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TEST_BATCH = 500

Data = tuple[Tensor, Tensor]


class Client(NumPyClient):
    def __init__(self, model: nn.Module, train: Data, test: Data) -> None:
        self._model, self._train, self._test = model, train, test
        self._parameters = list(model.parameters())
        self._rounds: list[Tensor] = []

    def fit(self, parameters: NDArrays, config: dict) -> tuple[NDArrays, int, dict]:
        self._become(parameters)
        self._rounds = self._rounds or list(torch.randperm(SAMPLES).view(ROUNDS, -1, BATCH))
        x, y = self._train
        for batch in self._rounds.pop():
            loss = nn.functional.cross_entropy(self._model(x[batch]), y[batch])
            gradients = torch.autograd.grad(loss, self._parameters)
            with torch.no_grad():
                torch._foreach_add_(self._parameters, gradients, alpha=-STEP)
        return parameters, SAMPLES, {}

    def evaluate(self, parameters: NDArrays, config: dict) -> tuple[float, int, dict]:
        self._become(parameters)
        x, y = self._test
        with torch.inference_mode():
            batches = zip(x.split(_TEST_BATCH), y.split(_TEST_BATCH), strict=True)
            hits = sum(int((self._model(images).argmax(1) == labels).sum()) for images, labels in batches)
        return 0.0, len(y), {"accuracy": hits / len(y)}

    def _become(self, parameters: NDArrays) -> None:
        """The model's tensors become views of the array, so training changes it in place."""
        vector_to_parameters(torch.from_numpy(parameters[0]), self._parameters)


class Strategy(FedAvg):
    """Every client trains in every round, and tests after each epoch."""

    def __init__(self, clients: int, model: nn.Module, listening: Event) -> None:
        super().__init__(
            min_fit_clients=clients,
            min_evaluate_clients=clients,
            min_available_clients=clients,
            initial_parameters=ndarrays_to_parameters([parameters_to_vector(model.parameters()).detach().numpy()]),
            evaluate_metrics_aggregation_fn=lambda heard: {"accuracy": fmean(each["accuracy"] for _, each in heard)},
        )
        self._listening = listening

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        self._listening.set()
        return super().initialize_parameters(client_manager)

    def configure_evaluate(self, server_round: int, parameters: Parameters, client_manager: ClientManager) -> list:
        return [] if server_round % ROUNDS else super().configure_evaluate(server_round, parameters, client_manager)


def shards(folder: str, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The gloo script's split."""
    (images, labels), rng, dealt = read(folder, "train"), np.random.default_rng(0), []
    for _ in range(count):
        classes = rng.choice(10, rng.integers(1, 6), replace=False) if rng.random() < 0.5 else range(10)
        own = rng.choice(np.flatnonzero(np.isin(labels, classes)), SAMPLES, replace=False)
        dealt.append((images[own], labels[own]))
    return dealt


def serve(address: str, strategy: Strategy, rounds: int) -> float:
    server = Server(client_manager=SimpleClientManager(), strategy=strategy)
    server.set_max_workers(2 * len(os.sched_getaffinity(0)))
    history = start_server(server_address=address, server=server, config=ServerConfig(rounds))
    return history.metrics_distributed["accuracy"][-1][1]


def join(address: str, listening: Event, model: nn.Module, shard: tuple[np.ndarray, np.ndarray], test: Data) -> None:
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    client = Client(model, tensors(*shard), test).to_client()
    listening.wait()
    start_client(server_address=address, client=client, insecure=True)


def main(topology: str, folder: str, epochs: str = "30") -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    count = len(json.loads(Path(topology).read_text())["nodes"])
    dealt, test = shards(folder, count), tensors(*read(folder, "t10k"))
    model = nn.Sequential(nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
    libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
    gc.freeze()  # Collecting the imports' objects would copy their pages in every client.
    gc.enable()
    fork = multiprocessing.get_context("fork")
    listening = fork.Event()
    clients = [fork.Process(target=join, args=(address, listening, model, each, test), daemon=True) for each in dealt]
    with tempfile.TemporaryDirectory() as home:
        os.environ["FLWR_HOME"] = home
        for client in clients:
            client.start()
        accuracy = serve(address, Strategy(count, model, listening), int(epochs) * ROUNDS)
        for client in clients:
            client.join()
    if any(client.exitcode for client in clients):
        sys.exit("a client failed")
    print(f"mean accuracy {accuracy:.4f}", flush=True)
    os._exit(0)  # As difffl-launch does, to save taking torch apart.


if __name__ == "__main__":
    main(*sys.argv[1:])
