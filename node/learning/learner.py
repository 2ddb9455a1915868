"""The local steps of each round."""

from collections.abc import Callable, Iterator
from functools import partial
from math import isfinite
from typing import Any

from torch import Tensor
from torch.optim import LBFGS

from difffl.node.common.seeds import random_state, restore_random_state, seed_everything
from difffl.node.config.sections import Training
from difffl.node.data.batches import Batch
from difffl.node.learning.optimizers import build_optimizer
from difffl.node.learning.task import Task, refuse_not_finite


class Learner:
    """Trains a task as a plain PyTorch loop would, and can be saved between any two steps."""

    def __init__(self, task: Task, training: Training, step_size: float, *stream: object) -> None:
        """`step_size` is before the schedule. `stream` seeds its batches and its rounds: the run's seed, and its id."""
        self._task, self._training, self._step_size, self._stream = task, training, step_size, stream
        self.steps = training.steps_for(task.train.count)
        self._parameters = dict(task.model.named_parameters())
        self._groups = [[name for name, each in self._parameters.items() if each.requires_grad]]
        """The optimizer's parameters. Those that are unfrozen later form further groups."""
        self._start_optimizer()
        self._batches: Iterator[Batch] | None = None
        self._round, self._steps_done = 0, 0
        self._random_state: dict[str, Any] | None = None

    @property
    def progress(self) -> tuple[int, int]:
        return self._round, self._steps_done

    def step_size(self, round: int) -> float:
        return self._step_size * float(self._task.schedule(round, self._training.rounds))

    def adapt(self, round: int, before_step: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Takes what remains of the round's steps. It yields after each, when it can be saved or abandoned."""
        self._enter(round)
        if self._batches is None:
            taken = (round - 1) * self.steps + self._steps_done
            self._batches = self._task.train.endless(self._training.batch_size, taken, "batches", *self._stream)
        for group in self._optimizer.param_groups:
            group["lr"] = self.step_size(round)
        while self._steps_done < self.steps:
            self._step(partial(self._gradients, next(self._batches), before_step))
            self._steps_done += 1
            yield
        self._clear_gradients()

    def state_dict(self) -> dict[str, Any]:
        return {
            "round": self._round,
            "steps_done": self._steps_done,
            "optimizer": self._optimizer.state_dict(),
            "unfrozen": self._groups[1:],
            "random": self._random_state or random_state(self._task.device),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._round, self._steps_done, self._random_state = state["round"], state["steps_done"], state["random"]
        self._groups[1:] = state.get("unfrozen", [])
        self._start_optimizer()
        if state["optimizer"]:
            self._optimizer.load_state_dict(state["optimizer"])

    def _start_optimizer(self) -> None:
        first, *later = ([self._parameters[name] for name in group] for group in self._groups)
        self._optimizer = build_optimizer(self._training, first)
        for group in later:
            self._optimizer.add_param_group({"params": group})
        known = {name for group in self._groups for name in group}
        self._frozen = {name: each for name, each in self._parameters.items() if name not in known}

    def _step(self, gradients: Callable[[], Tensor]) -> None:
        if isinstance(self._optimizer, LBFGS):
            self._optimizer.step(gradients)
            return
        gradients()  # Not as a closure, since the optimizer's hooks run before that.
        if unfrozen := [name for name, each in self._frozen.items() if each.requires_grad]:
            self._groups.append(unfrozen)
            step_size = self._optimizer.param_groups[0]["lr"]
            self._optimizer.add_param_group({"params": [self._frozen.pop(name) for name in unfrozen], "lr": step_size})
        self._optimizer.step()

    def _enter(self, round: int) -> None:
        if round > self._round + 1:
            # The model is now the neighbours', so what the optimizer remembers is of another one.
            self._start_optimizer()
            self._batches = None
        if round > self._round:
            self._round, self._steps_done = round, 0
            seed_everything("round", *self._stream, round, device=self._task.device)
        elif self._random_state:
            restore_random_state(self._random_state, self._task.device)
        self._random_state = None

    def _gradients(self, batch: Batch, before_step: Callable[[], None]) -> Tensor:
        self._clear_gradients()
        loss: Tensor = self._task.loss(*self._task.predict(batch))
        if not isfinite(loss.item()):
            refuse_not_finite("training", batch)
        loss.backward()
        before_step()
        return loss

    def _clear_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None
