"""What a strategy can do in a round. With nothing overridden, it is the paper's diffusion."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from difffl.node.algorithm.vectors import weighted_sum
from difffl.node.algorithm.weights import Contribution
from difffl.node.errors import Mistake

Split = Callable[[Tensor], list[tuple[Tensor, Tensor]]]
"""From a flat vector to pairs of a trainable parameter and its part of the vector, on the parameter's device."""
Weigh = Callable[[Sequence[Contribution]], list[float]]
"""Applies the weight rule, and gives a weight for each contribution. Call it once a round at most."""


@dataclass(frozen=True)
class Update:
    """What a round's local steps did to the trainable parameters. The tensors are flat, and must not be written to."""

    w: Tensor
    """Before the steps."""
    psi: Tensor
    """After the steps."""
    steps: int
    """How many there were."""
    step_size: float
    """Their step size, μ."""


class Strategy:
    """A training method. Subclass it, and override the methods that differ from diffusion.

    Each node makes one, from `algorithm.strategy_arguments`. The methods stand in the order in which they are called.
    A node that continues from a checkpoint may call `start_round` and `publish` again, so these leave `state` alone.
    """

    vectors: tuple[str, ...] = ()
    """The names of the vectors that `publish` returns."""
    needs_delta: bool = False
    """Whether it reads the contributions' `delta`."""
    needs_weights: str | None = None
    """The value that `algorithm.weights` must have, if only one will do."""
    lowest_eigenvalue: float | None = None
    """If it is set, Metropolis weights are scaled down until their matrix has no eigenvalue below it."""
    state: dict[str, Any]
    """All that it remembers between rounds: numbers, text, tensors, and lists and dicts of them.

    `publish`, `combine` and `end_round` may change no other attribute.
    It is saved in checkpoints. When a layer is unfrozen, each vector in it gets zeros for the new parameters.
    """

    def initial_state(self, w: Tensor) -> dict[str, Any]:
        """The `state` at the start, and again after the node has caught up. `w` is the trainable parameters, flat."""
        return {}

    def start_round(self, w: Tensor, split: Split) -> None:
        """Prepares for the round's steps. `split` turns a flat vector into pairs of a parameter and its part."""

    def before_step(self) -> None:
        """May change the parameters' gradients, which the optimizer then uses."""

    def after_step(self, share: float) -> None:
        """May change the parameters in place. The shares of a round's steps add up to 1."""

    def publish(self, update: Update) -> Mapping[str, Tensor]:
        """The `vectors` to send along with ψ, each as long as `update.psi`."""
        return {}

    def combine(self, own: Contribution, heard: Sequence[Contribution], weigh: Weigh) -> Tensor:
        """The next model, w = Σ a_l ψ_l. `weigh` applies the weight rule, and may be called once.

        `heard` holds `own` and at least one other, in the order of the file's nodes. A node that has no other to
        combine with keeps its ψ, and this is not called.
        """
        return weighted_sum(weigh(heard), [each.psi for each in heard])

    def end_round(self, update: Update, combined: Tensor) -> None:
        """May update `state`. `combined` is the trainable parameters with which the next round starts."""

    @staticmethod
    def add_to_gradient(parameter: Tensor, term: Tensor) -> None:
        """For `before_step`. It also serves where the gradient is missing or sparse, and spares what is frozen."""
        if parameter.requires_grad:
            term = term.to(parameter.dtype)
            parameter.grad = term.clone() if parameter.grad is None else term + parameter.grad


def overrides(strategy: Strategy, *methods: str) -> bool:
    """Whether it does anything of its own in these. A node neither keeps nor asks for what no method uses."""
    return any(getattr(type(strategy), name) is not getattr(Strategy, name) for name in methods)


@contextmanager
def watched(strategy: Strategy, *inputs: Tensor) -> Iterator[None]:
    """Refuses the two slips that would spoil a run in silence: writing to an input, and keeping what is not saved."""
    versions, kept = [*map(_version, inputs)], dict(vars(strategy))
    marks = {name: _version(each) for name, each in kept.items()}
    yield
    if versions != [*map(_version, inputs)]:
        raise Mistake("the strategy or the weight rule wrote to a tensor that it was given; clone() it first")
    for name, each in vars(strategy).items():
        if name != "state" and (kept.get(name) is not each or marks.get(name) != _version(each)):
            raise Mistake(f'the strategy changed self.{name}, which a checkpoint would lose; use self.state["{name}"]')


def _version(value: object) -> int | None:
    """torch counts the writes to a tensor and its views."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None
