"""From a topology's `algorithm` to the objects that carry it out. Built-in ones are made as the user's are."""

import inspect
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from pkgutil import resolve_name
from typing import Any, cast

from torch import nn

from difffl.node.aggregation.aggregator import Aggregator, Method
from difffl.node.aggregation.attacks import ByzantineAggregator
from difffl.node.aggregation.shared_state import SharedState
from difffl.node.algorithm.strategies.base import Strategy
from difffl.node.algorithm.weights import Adaptive, Constant, Metropolis, WeightRule, scale_for
from difffl.node.config.code import load_code
from difffl.node.config.sections import STRATEGIES
from difffl.node.config.topology import Topology
from difffl.node.config.values import shown
from difffl.node.link.protocol.codecs import CODECS

_NO_RULE = "algorithm.weights", "a rule is a class that has `needs_delta` and `__call__(self, heard, state)`"


def build_aggregator(topology: Topology, id: str, model: nn.Module, samples: int) -> Aggregator:
    parts = id, samples, SharedState(model), build_method(topology, id)
    is_liar = id in (topology.algorithm.liars or ())
    return ByzantineAggregator(*parts, load_code(topology, "algorithm.lie")) if is_liar else Aggregator(*parts)


def build_method(topology: Topology, id: str) -> Method:
    around, strategy = {id, *topology.neighbours(id)}, _strategy(topology)
    neighbourhood, rule = [node for node in topology.running if node in around], _rule(topology, id, strategy)
    return Method(neighbourhood, strategy, rule, topology.algorithm.guard, CODECS[topology.link.codec], topology.seed)


def _strategy(topology: Topology) -> Strategy:
    settings = topology.algorithm
    if built_in := STRATEGIES.get(settings.strategy):
        kind = resolve_name(f"difffl.node.algorithm.strategies.{built_in}")
    else:
        kind = load_code(topology, "algorithm.strategy")
    if not (isinstance(kind, type) and issubclass(kind, Strategy)):
        raise topology.mistake("algorithm.strategy", f"{settings.strategy} must be a subclass of difffl.Strategy")
    for name in set(dir(kind)) - set(dir(Strategy)):
        for meant in get_close_matches(name, dir(Strategy), n=1, cutoff=0.85):
            if not name.startswith("_") and getattr(kind, meant) is getattr(Strategy, meant):
                raise topology.mistake("algorithm.strategy", f'"{name}" is never used; did you mean "{meant}"?')
    strategy: Strategy = _made(topology, "strategy", kind, settings.arguments)
    if not isinstance(strategy.vectors, tuple | list):
        raise topology.mistake("algorithm.strategy", 'its `vectors` must be a tuple of names, such as ("y",)')
    if strategy.needs_weights not in (None, settings.weights):
        problem = f'the strategy "{settings.strategy}" needs "{strategy.needs_weights}", not {shown(settings.weights)}'
        raise topology.mistake("algorithm.weights", problem)
    return strategy


def _rule(topology: Topology, id: str, strategy: Strategy) -> WeightRule:
    settings, lowest = topology.algorithm, strategy.lowest_eigenvalue
    match settings.weights:
        case "adaptive":
            return Adaptive(settings.gompertz)
        case "constant":
            return Constant()
        case "metropolis":
            return Metropolis(topology.adjacency, id, 1.0 if lowest is None else scale_for(topology.adjacency, lowest))
    rule = _made(topology, "weights", load_code(topology, "algorithm.weights"), settings.weights_arguments or {})
    if not callable(rule) or not isinstance(getattr(rule, "needs_delta", None), bool):
        raise topology.mistake(*_NO_RULE)
    return cast(WeightRule, rule)


def _made(topology: Topology, key: str, kind: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """A constructor refuses a value by raising ValueError."""
    name, arguments_key = getattr(topology.algorithm, key), f"algorithm.{key}_arguments"
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError as error:
        blame = (arguments_key, f"{name}: {error}") if isinstance(kind, type) or arguments else _NO_RULE
        raise topology.mistake(*blame) from None
    try:
        return kind(**arguments)
    except ValueError as error:
        raise topology.mistake(arguments_key, f"{name}: {error}") from None
