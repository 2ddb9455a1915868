"""What an experiment's run folders add up to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, stdev
from typing import NamedTuple

import mpmath

from difffl.launcher.experiment.plan import Experiment, Trial
from difffl.launcher.experiment.running import has_diverged, honest_result
from difffl.launcher.run.results import Result, gather
from difffl.node.config.code import forgetting_own_modules, load_code, named_code
from difffl.node.config.values import shown
from difffl.node.errors import Mistake, listing, suggestion


class Estimate(NamedTuple):
    """A mean over seeds."""

    mean: float
    margin: float | None
    """Half the interval's width. One seed gives none."""


def estimate(values: Sequence[float]) -> Estimate:
    count = len(values)
    return Estimate(fmean(values), students_t(count - 1) * stdev(values) / math.sqrt(count) if count > 1 else None)


@cache
def students_t(freedom: int) -> float:
    """The value that |t| exceeds one time in twenty."""

    def excess(t: float) -> float:
        return float(mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True) - 0.05)

    return float(mpmath.findroot(excess, (1.9, 13), solver="bisect", tol=1e-9, verify=False))


_DIRECTIONS = {"accuracy": 1, "rmse": -1, "mae": -1, "loss": -1}
"""1 where higher is better."""


class Point(NamedTuple):
    """A score after one epoch."""

    epoch: int
    round: int
    bytes_per_node: float
    score: Estimate


@dataclass(frozen=True)
class Attempt:
    """One variant with one seed."""

    seed: int
    status: str
    curve: list[Point]
    missed_rounds: int
    error: str | None

    @property
    def counts(self) -> bool:
        return self.status in ("finished", "degraded") and bool(self.curve)


@dataclass(frozen=True)
class Variant:
    """One variant's runs, over all seeds."""

    name: str
    attempts: list[Attempt]

    @property
    def finals(self) -> dict[int, float]:
        """By seed."""
        return {each.seed: each.curve[-1].score.mean for each in self.attempts if each.counts}

    @property
    def curve(self) -> list[Point]:
        """The mean over the runs that reached their last round."""
        by_epoch: dict[int, list[Point]] = {}
        for point in (point for each in self.attempts if each.counts for point in each.curve):
            by_epoch.setdefault(point.epoch, []).append(point)
        return [_mean(points) for _, points in sorted(by_epoch.items())]

    def lead_over(self, other: "Variant") -> Estimate | None:
        """Seed by seed, which takes out the chance in the partition that both share."""
        theirs = other.finals
        differences = [final - theirs[seed] for seed, final in self.finals.items() if seed in theirs]
        return estimate(differences) if differences else None


@dataclass(frozen=True)
class Summary:
    """The variants, and the score that compares them."""

    score: str
    direction: int
    """1 where a higher score is better, −1 where a lower one is, and 0 where that is not known."""
    target: float | None
    variants: list[Variant]

    @property
    def is_complete(self) -> bool:
        return all(each.counts or each.status == "diverged" for variant in self.variants for each in variant.attempts)

    def first_at_target(self, curve: Sequence[Point]) -> Point | None:
        if self.target is None:
            return None
        sign = self.direction
        return next((point for point in curve if sign * point.score.mean >= sign * self.target), None)


def summarise(experiment: Experiment) -> Summary:
    results = [(trial, honest_result(trial)) for trial in experiment.trials()]
    complete = [(trial, result) for trial, result in results if result.is_complete]
    score = _common_score(experiment, complete)
    direction = _direction(experiment, score)
    attempts: dict[str, list[Attempt]] = {name: [] for name in experiment.variants}
    for trial, result in results:
        attempts[trial.variant].append(_attempt(trial, result, score))
    variants = {name: Variant(name, each) for name, each in attempts.items()}
    if isinstance(target := experiment.target, str):
        curve = variants[target].curve
        target = curve[-1].score.mean if curve else None
    return Summary(score, direction, target if direction else None, list(variants.values()))


def _common_score(experiment: Experiment, complete: Sequence[tuple[Trial, Result]]) -> str:
    """The first that all runs have: of the metrics that the user named, or else of our own."""
    named = [result.named() for _, result in complete]
    if score := experiment.score:
        if names := next((list(each) for each in named if score not in each), None):
            hint = suggestion(score, names) or f"; it has {listing(names)}"
            raise Mistake(f"{experiment.file}: score: a run has no {shown(score)}{hint}")
        return score
    own = [list(result.metrics)[: len(trial.topology.training.metrics)] for trial, result in complete]
    common = [name for name in (own[0] if own else ()) if all(name in each for each in own)]
    ours = ["accuracy", "rmse", "mae"]
    # A number to reach that names no score is one of ours.
    order = [*ours, *common] if isinstance(experiment.target, float) else [*common, *ours]
    return next((score for score in order if all(score in each for each in named)), "loss")


def _direction(experiment: Experiment, score: str) -> int:
    """Never guessed. Only a target needs it, and only then is the metric's code asked."""
    if experiment.better or experiment.target is None:
        return {"higher": 1, "lower": -1}.get(experiment.better or "", 0)
    topology = next(iter(experiment.variants.values()))
    for key, code in named_code(topology).items():
        if key.startswith("training.metrics") and score in (code.name, f"{code.place}:{code.name}"):
            with forgetting_own_modules(topology):
                if (is_higher := higher_is_better(load_code(topology, key))) is not None:
                    return 1 if is_higher else -1
    return _DIRECTIONS.get(score, 0)


def higher_is_better(metric: object) -> bool | None:
    """As a torchmetrics Metric says it."""
    return getattr(metric() if isinstance(metric, type) else metric, "higher_is_better", None)


def _attempt(trial: Trial, result: Result, score: str) -> Attempt:
    everyone = gather(trial.folder, trial.topology.running, trial.topology.training.epochs).nodes
    error = next((f"node {id}: {node.error.splitlines()[-1]}" for id, node in everyone.items() if node.error), None)
    if has_diverged(trial):
        status = "diverged"
    elif error:
        status = "failed"
    else:
        status = result.status if result.is_complete else "to do"
    curve = [
        Point(each.epoch, each.round, each.bytes_per_node, Estimate(each.named()[score], None))
        for each in result.epochs
        if score in each.named()
    ]
    return Attempt(trial.topology.seed, status, curve, sum(node.missed_rounds for node in everyone.values()), error)


def _mean(points: Sequence[Point]) -> Point:
    sent, score = fmean(each.bytes_per_node for each in points), estimate([each.score.mean for each in points])
    return Point(points[0].epoch, points[0].round, sent, score)
