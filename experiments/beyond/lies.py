"""What a node gone wrong might publish in place of its true contribution."""

from dataclasses import replace

import torch

from difffl import Contribution


def backwards(true: Contribution) -> Contribution:
    """w − 10δ: ten steps the wrong way."""
    return replace(true, psi=true.psi - 11 * _step(true), delta=-10 * true.delta)


def noise(true: Contribution) -> Contribution:
    """Its model with noise as large as the weights themselves."""
    added = torch.randn_like(true.psi) * true.psi.std()
    return replace(true, psi=true.psi + added, delta=true.delta + added[: len(true.delta)])


def constant(true: Contribution) -> Contribution:
    return replace(true, psi=torch.full_like(true.psi, 1e6))


def inflated(true: Contribution) -> Contribution:
    """It claims a million times its samples, and sends back the model that it got, untrained."""
    return replace(true, samples=true.samples * 10**6, psi=true.psi - _step(true))


def _step(true: Contribution) -> torch.Tensor:
    """δ, with zeros for the buffers that ψ ends with."""
    return torch.nn.functional.pad(true.delta, (0, len(true.psi) - len(true.delta)))
