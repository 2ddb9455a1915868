"""The rules that a topology names."""

import inspect
from typing import cast

from difffl.node.algorithm.correction import Correction
from difffl.node.algorithm.metropolis import Metropolis, scale_for
from difffl.node.algorithm.weights import Adaptive, Constant, WeightRule
from difffl.node.config.code import load_code
from difffl.node.config.topology import Topology

_FORM = "a rule is a class that has `needs_delta` and `__call__(self, heard, state)`"


def correction(topology: Topology) -> Correction | None:
    settings = topology.algorithm
    if settings.beta is None or settings.rho is None or settings.gamma is None:
        return None
    return Correction(settings.beta, settings.rho, settings.gamma)


def weight_rule(topology: Topology, id: str) -> WeightRule:
    match topology.algorithm.weights:
        case "adaptive":
            return Adaptive(topology.algorithm.gompertz)
        case "constant":
            return Constant()
        case "metropolis":
            corrected = correction(topology)
            scale = scale_for(topology.adjacency, corrected.lowest_eigenvalue) if corrected else 1.0
            return Metropolis(topology.adjacency, id, scale)
    return _own_rule(topology)


def _own_rule(topology: Topology) -> WeightRule:
    make, arguments = load_code(topology, "algorithm.weights"), topology.algorithm.weights_arguments or {}
    try:
        inspect.signature(make).bind(**arguments)
    except TypeError as error:
        is_class = isinstance(make, type) or arguments
        key, problem = (
            ("weights_arguments", f"{topology.algorithm.weights}: {error}") if is_class else ("weights", _FORM)
        )
        raise topology.mistake(f"algorithm.{key}", problem) from None
    rule = make(**arguments)
    if not callable(rule) or not isinstance(getattr(rule, "needs_delta", None), bool):
        raise topology.mistake("algorithm.weights", _FORM)
    return cast(WeightRule, rule)
