"""An experiment file, checked, as the launches that it asks for."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from difffl.node.common.files import read_json
from difffl.node.config.identity import run_identity
from difffl.node.config.sections import Text, label_key
from difffl.node.config.topology import FORMAT, Format, Topology
from difffl.node.config.topology_file import mistakes_in, parse_topology
from difffl.node.config.values import Number, Section, Whole, WrongKey, node_id, one_of, shown
from difffl.node.errors import Mistake, printable, suggestion
from difffl.node.runtime.process import with_threads

VARIANTS = "variants"
MAX_VARIANTS = 200
MAX_SEEDS = 1000
_SECTIONS = ("algorithm", "training", "data", "link")

_SEED_COUNT: TypeAdapter[int] = TypeAdapter(Annotated[Whole, Field(ge=1, le=MAX_SEEDS)])
_SCORE: TypeAdapter[float] = TypeAdapter(Annotated[Number, Field(allow_inf_nan=False)])

Settings = dict[str, Any]


def _seeds(given: object) -> object:
    """A count stands for the seeds 0, 1, 2, ..."""
    if isinstance(given, list):
        return given
    try:
        return list(range(_SEED_COUNT.validate_python(given)))
    except ValidationError:
        expected = f"a list of seeds, or their count from 1 to {MAX_SEEDS:,}"
        raise ValueError(f"expected {expected}, not {shown(given)}") from None


class ExperimentFile(Section):
    """An experiment file as it is written."""

    format: Format = FORMAT
    """The version of the file's layout."""
    base: Any
    """The path of a topology file, relative to this file, or the topology itself."""
    settings: Settings = Field(default_factory=dict)
    """Changes to the base that hold for every variant."""
    variants: Annotated[dict[str, Settings], Field(min_length=1, max_length=MAX_VARIANTS)]
    """Each variant's name, with its own changes. A name becomes a folder name, so the rules for an id apply."""
    seeds: Annotated[tuple[Whole, ...], Field(min_length=1, max_length=MAX_SEEDS), BeforeValidator(_seeds)] = (0,)
    """A list of seeds, or a count, which stands for 0, 1, 2, ..."""
    target: Number | str | None = None
    """A score to reach, such as the accuracy 0.85, or the name of the variant whose final score is the target."""
    score: Text | None = None
    """What to compare: `accuracy`, `loss`, or the name of one of `training.metrics`."""
    better: Annotated[str, one_of("higher", "lower")] | None = None
    """`higher` or `lower`: which way the score improves. It is needed only for a metric that does not say so itself."""

    @field_validator("target", mode="plain")
    @classmethod
    def _number_or_variant(cls, given: object, info: ValidationInfo) -> float | str | None:
        names = {label_key(name): node_id(name) for name in info.data.get("variants", ())}
        if given is None or (isinstance(given, str) and label_key(given) in names):
            return given and names[label_key(given)]
        try:
            return _SCORE.validate_python(given)
        except ValidationError:
            hint = suggestion(str(given), names.values())
            raise ValueError(f"{shown(given)} is neither a number, such as 0.9, nor a variant{hint}") from None

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, given: Any) -> Any:
        """Each names a folder."""
        seen: dict[str, str] = {}
        for name in variants if isinstance(variants := given.get("variants"), dict) else ():
            try:
                first = seen.setdefault(node_id(name).casefold(), name)
            except ValueError as error:
                raise WrongKey("variants", str(error).replace("the id", "the name", 1)) from None
            if first != name:
                raise WrongKey("variants", f"{shown(first)} and {shown(name)} would share a folder")
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not isinstance(self.base, str | dict):
            raise WrongKey("base", f"expected a topology file's path, or a topology, not {shown(self.base)}")
        if len(set(self.seeds)) < len(self.seeds):
            raise WrongKey("seeds", f"{max(self.seeds, key=self.seeds.count)} is given twice")
        return self


@dataclass(frozen=True)
class Trial:
    """One variant with one seed."""

    variant: str
    topology: Topology
    folder: Path


@dataclass(frozen=True)
class Experiment:
    """An experiment whose variants have all been checked."""

    file: Path
    folder: Path
    variants: dict[str, Topology]
    changes: dict[str, Settings]
    """How each variant differs from the base."""
    seeds: tuple[int, ...]
    target: float | str | None
    """A score, or the variant whose final score it is."""
    score: str | None
    """The one to compare by, where the file names it."""
    better: str | None
    """Whether a "higher" or a "lower" score is, where the file says so."""

    def trials(self) -> Iterator[Trial]:
        """Seed by seed, so that an experiment that is stopped early has compared like with like."""
        for seed in self.seeds:
            for name, topology in self.variants.items():
                folder = self.folder / VARIANTS / name / f"seed-{seed}"
                yield Trial(name, topology.model_copy(update={"seed": seed}), folder)


def read_experiment(file: Path, folder: Path, overrides: Mapping[str, Any]) -> Experiment:
    """`overrides` hold for every variant. Every variant is checked before any is run."""
    spec = _checked(read_json(file), file)
    base_file = file.parent / spec.base.replace("\\", "/") if isinstance(spec.base, str) else file
    base = read_json(base_file) if isinstance(spec.base, str) else spec.base
    common, variants, changes = _dotted(spec.settings), {}, {}
    for name, settings in spec.variants.items():
        variant = f"variant {shown(name)}"
        layers = {
            f"{file}: settings:": common,
            f"{file}: {variant}:": _dotted(settings),
            "--set": overrides,
        }
        try:
            topology = _topology(base, base_file, layers)
        except Mistake as error:
            # The key that is blamed may be another layer's, and wrong only beside this variant's.
            raise Mistake(str(error) if variant in str(error) else f"{error} (in {variant})") from None
        changes[node_id(name)] = common | _dotted(settings) | dict(overrides)
        run_identity(topology)  # Finds the code files.
        variants[node_id(name)] = with_threads(topology, nodes_here=len(topology.running))
    is_classifying = all(each.training.loss == "cross_entropy" for each in variants.values())
    is_accuracy = spec.score == "accuracy" if spec.score else is_classifying
    if is_accuracy and isinstance(spec.target, float) and not 0 <= spec.target <= 1:
        raise Mistake(f"{file}: target: an accuracy runs from 0 to 1; write 90% as 0.9")
    return Experiment(file, folder, variants, changes, spec.seeds, spec.target, spec.score, spec.better)


def _checked(document: Any, file: Path) -> ExperimentFile:
    if not isinstance(document, dict) or "nodes" in document:
        raise Mistake(f'{file}: expected an experiment, such as {{"base": "net.json", "variants": {{"a": {{}}}}}}')
    try:
        return ExperimentFile.model_validate(document)
    except ValidationError as error:
        raise Mistake("\n".join(f"{file}: {printable(key)}: {text}" for key, text in mistakes_in(error))) from None


def _dotted(settings: Settings) -> Settings:
    """A section changes only the keys that it names, so that the base's others stay."""
    flat: Settings = {}
    for key, value in settings.items():
        is_section = key in _SECTIONS and isinstance(value, dict)
        flat |= {f"{key}.{inner}": each for inner, each in value.items()} if is_section else {key: value}
    return flat


def _topology(base: Any, file: Path, layers: Mapping[str, Mapping[str, Any]]) -> Topology:
    """`layers` are settings by where they came from. The last wins."""
    origins = {key: origin for origin, settings in layers.items() for key in settings}
    if "seed" in origins:
        raise Mistake(f"{origins['seed']} seed: all variants share the experiment's `seeds`")
    return parse_topology(base, file, {key: layers[origin][key] for key, origin in origins.items()}, origins)
