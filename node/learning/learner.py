"""The local steps of each round."""

from collections.abc import Iterator
from functools import partial
from math import ceil
from typing import Any

from torch import Tensor

from difffl.node.data.batches import Batch
from difffl.node.learning.optimizers import build_optimizer, schedule
from difffl.node.learning.task import Task
from difffl.node.seeds import random_state, restore_random_state, seed_everything
from difffl.node.topology.settings import Topology


class Learner:
    def __init__(self, topology: Topology, id: str, task: Task) -> None:
        training = topology.training
        self._topology, self._id, self._task = topology, id, task
        self.steps = training.local_steps or ceil(task.train.count / (training.batch_size * training.rounds_per_epoch))
        self._parameters = [each for each in task.model.parameters() if each.requires_grad]
        self._optimizer, self._schedule = build_optimizer(topology, self._parameters), schedule(topology)
        self._batches: Iterator[Batch] | None = None
        self._round, self._steps_done = 0, 0
        self._random_state: dict[str, Any] | None = None

    @property
    def progress(self) -> tuple[int, int]:
        return self._round, self._steps_done

    def step_size(self, round: int) -> float:
        return self._topology.step_size(self._id) * float(self._schedule(round, self._topology.training.rounds))

    def adapt(self, round: int) -> Iterator[None]:
        """Takes what remains of the round's steps. It yields after each, when it can be saved or abandoned."""
        self._enter(round)
        if self._batches is None:
            taken = (round - 1) * self.steps + self._steps_done
            size, seed = self._topology.training.batch_size, self._topology.seed
            self._batches = self._task.train.endless(size, taken, "batches", seed, self._id)
        for group in self._optimizer.param_groups:
            group["lr"] = self.step_size(round)
        while self._steps_done < self.steps:
            self._optimizer.step(partial(self._gradients, next(self._batches)))
            self._steps_done += 1
            yield
        self._clear_gradients()

    def state_dict(self) -> dict[str, Any]:
        return {
            "round": self._round,
            "steps_done": self._steps_done,
            "optimizer": self._optimizer.state_dict(),
            "random": self._random_state or random_state(self._task.device),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._round, self._steps_done, self._random_state = state["round"], state["steps_done"], state["random"]
        self._optimizer.load_state_dict(state["optimizer"])

    def _enter(self, round: int) -> None:
        if round > self._round + 1:
            # The model is now the neighbours', so what the optimizer remembers is of another one.
            self._optimizer, self._batches = build_optimizer(self._topology, self._parameters), None
        if round > self._round:
            self._round, self._steps_done = round, 0
            seed_everything("round", self._topology.seed, self._id, round, device=self._task.device)
        elif self._random_state:
            restore_random_state(self._random_state, self._task.device)
        self._random_state = None

    def _gradients(self, batch: Batch) -> Tensor:
        self._clear_gradients()
        loss: Tensor = self._task.loss(*self._task.predict(batch))
        loss.backward()
        return loss

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
