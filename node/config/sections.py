"""The sections of a topology file, with their defaults."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from difffl.node.config.values import (
    Count,
    NodeId,
    Number,
    Seconds,
    Section,
    StepSize,
    Whole,
    WrongKey,
    code_name,
    code_or_one_of,
    is_path,
    one_of,
    shown,
    torchvision_name,
)

CENTRALIZED = "centralized"
STRATEGIES = {
    "diffusion": "base:Strategy",
    "consensus": "consensus:Consensus",
    "corrected": "corrected:Corrected",
    "fedprox": "fedprox:FedProx",
    "individual": "individual:Individual",
    CENTRALIZED: "individual:Individual",
}
"""The built-in ones, each with its file and class in node/algorithm/strategies."""
GUARD_FACTOR = 3.0
MAX_LABELS = 100_000
PARTITION_KEYS = ("samples", "split", "skewed", "classes_per_node", "alpha")
_STRATEGY_KEYS = {"epsilon": "consensus", "beta": "corrected", "rho": "corrected", "gamma": "corrected"}
"""Arguments that have a key of their own, each with its strategy."""
_STRATEGY_DEFAULTS = {"corrected": {"weights": "metropolis", "beta": 0.85, "rho": 0.9, "gamma": 0.5}}


def _code(text: str) -> str:
    if not code_name(text):
        raise ValueError(f'{shown(text)} does not name a function, as "task.py:name" does')
    return text


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|mps|cuda(:[0-9]+)?", text.lower()):
        raise ValueError(f"{shown(text)} is not cpu, mps, cuda or cuda:N")
    return text.lower()


def label_key(name: str) -> str:
    """A class is the same in any letter case, and however a file system spells its accents."""
    return unicodedata.normalize("NFC", name.strip()).casefold()


def _label_names(given: object) -> object:
    """A count stands for the names 0, 1, 2, ..."""
    if type(given) is int:
        if not 0 < given <= MAX_LABELS:
            raise ValueError(f"expected the classes' names, or their count from 1 to {MAX_LABELS:,}")
        return [str(label) for label in range(given)]
    return [str(name) if type(name) is int else name for name in given] if isinstance(given, list) else given


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    seen: set[str] = set()
    for name in names:
        if label_key(name) in seen:
            raise ValueError(f"{shown(name)} is given twice")
        seen.add(label_key(name))
    return names


Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Device = Annotated[str, AfterValidator(_device)]
Samples = Annotated[Count, Field(le=10**6)]
# Without it pydantic builds an error for each wrong entry of a list, however long.
Ids = Annotated[tuple[NodeId, ...], Field(fail_fast=True)]
Arguments = dict[str, JsonValue]
Labels = Annotated[
    tuple[Text, ...],
    Field(min_length=1, max_length=MAX_LABELS, fail_fast=True),
    BeforeValidator(_label_names),
    AfterValidator(_distinct),
]
_SOURCE = code_or_one_of("mnist", also=(torchvision_name, is_path), like='"torchvision:CIFAR10", "data/{id}", ')


def _guard_factor(given: object) -> object:
    return {"true": GUARD_FACTOR, "false": None}.get(str(given).strip().lower(), given)


class Algorithm(Section):
    """How a node combines its model with its neighbours'."""

    strategy: Annotated[str, code_or_one_of(*STRATEGIES)] = "diffusion"
    """The training method: `diffusion`, `corrected`, `fedprox`, `consensus`, `individual`, `centralized`, or code that
    names a subclass of `difffl.Strategy`.
    """
    strategy_arguments: Arguments | None = None
    """Keyword arguments for a strategy of your own, or `mu` for `fedprox`."""
    weights: Annotated[str, code_or_one_of("adaptive", "constant", "metropolis")] = "adaptive"
    """The weight rule: `adaptive`, `constant`, `metropolis`, or code. With `corrected` it must be `metropolis`."""
    weights_arguments: Arguments | None = None
    """Keyword arguments for a weight rule of your own."""
    gompertz: Annotated[Number, Field(ge=0, le=10**6)] = 5.0
    """α of the `adaptive` rule: how strongly it favours nodes whose updates agree with the neighbourhood's."""
    epsilon: Annotated[Number, Field(ge=0, le=1)] = 0.5
    """ε of `consensus`: the neighbours' share of the next model."""
    beta: Annotated[Number, Field(ge=0, lt=1)] | None = None
    """β of `corrected`: its momentum."""
    rho: Annotated[Number, Field(ge=0, le=1)] | None = None
    """ρ of `corrected`: the share of the correction that is kept from one round to the next."""
    gamma: Annotated[Number, Field(ge=0, le=1)] | None = None
    """γ of `corrected`: how fast the correction is learned."""
    guard: Annotated[Annotated[Number, Field(gt=1, le=10**6)] | None, BeforeValidator(_guard_factor)] = None
    """`true` screens neighbours for bad models, with the factor 3. A number sets the factor: a lower one is stricter.
    """
    liars: Annotated[Ids, Field(min_length=1)] | None = None
    """The ids of nodes that publish a false model, to simulate an attack. It needs `lie`."""
    lie: Annotated[str, AfterValidator(_code)] | None = None
    """Code that turns a liar's true `Contribution` into the one that it publishes."""

    @property
    def exchanges(self) -> bool:
        return STRATEGIES.get(self.strategy) != STRATEGIES["individual"]

    @property
    def arguments(self) -> dict[str, JsonValue]:
        """All that the strategy is made with."""
        own = {key: getattr(self, key) for key, owner in _STRATEGY_KEYS.items() if owner == self.strategy}
        return own | (self.strategy_arguments or {})

    @property
    def unused_keys(self) -> dict[str, str]:
        """Those that have no effect, each with the reason."""
        unused = {
            key: f'only the strategy "{owner}" uses it, and the strategy is {shown(self.strategy)}'
            for key, owner in _STRATEGY_KEYS.items()
            if owner != self.strategy
        }
        if self.weights != "adaptive":
            unused["gompertz"] = f'only the weights "adaptive" use it, and the weights are {shown(self.weights)}'
        elif not self.exchanges:
            unused["gompertz"] = f'the strategy "{self.strategy}" weighs no neighbours'
        return unused

    @property
    def idle_keys(self) -> dict[str, str]:
        """The unused keys that were changed all the same."""
        fields = Algorithm.model_fields
        return {key: why for key, why in self.unused_keys.items() if getattr(self, key) != fields[key].default}

    @model_validator(mode="before")
    @classmethod
    def _fill_in_the_strategys_defaults(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        defaults = _STRATEGY_DEFAULTS.get(str(given.get("strategy")).strip().lower(), {})
        return defaults | {key: each for key, each in given.items() if each is not None or key not in defaults}

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Self:
        if self.weights_arguments and not code_name(self.weights):
            raise WrongKey("weights_arguments", f'only a rule of your own takes them, and "{self.weights}" is built in')
        if (needed := _STRATEGY_DEFAULTS.get(self.strategy, {}).get("weights", self.weights)) != self.weights:
            raise WrongKey("weights", f'the strategy "{self.strategy}" needs "{needed}", not {shown(self.weights)}')
        for key in self.strategy_arguments or ():
            if _STRATEGY_KEYS.get(key) == self.strategy:
                raise WrongKey(f"strategy_arguments.{key}", f"give it as algorithm.{key}")
        if bool(self.liars) != bool(self.lie):
            raise WrongKey("lie" if self.liars else "liars", "missing; `liars` and `lie` go together")
        return self


class Training(Section):
    """How a node learns by itself."""

    epochs: Count = 30
    """The length of the run. Raise it to continue a run that has finished."""
    rounds_per_epoch: Count = 6
    """How many times in an epoch a node exchanges models with its neighbours."""
    batch_size: Count = 10
    """The samples in one optimizer step."""
    step_size: StepSize = 0.01
    """The optimizer's learning rate."""
    init: Annotated[str, one_of("shared", "independent")] = "shared"
    """`shared` starts all nodes from the same model. `independent` gives each node its own first model."""
    local_steps: Count | None = None
    """The optimizer steps in a round. By default, as many as make an epoch one pass over the node's data."""
    loss: Annotated[str, code_or_one_of("cross_entropy", "mse")] = "cross_entropy"
    """`cross_entropy`, `mse`, or code."""
    metrics: Annotated[tuple[Annotated[str, code_or_one_of("mae", "rmse")], ...], Field(fail_fast=True)] = ()
    """Further scores to compute on the test set. Each is `mae`, `rmse`, or code."""
    optimizer: Annotated[Text, AfterValidator(str.lower)] = "sgd"
    """The name of any class in `torch.optim`."""
    optimizer_arguments: Arguments | None = None
    """The optimizer's keyword arguments, without `lr`."""
    schedule: Annotated[str, code_or_one_of("constant", "cosine", "linear")] = "constant"
    """How the step size changes over the run: `constant`, `cosine`, `linear`, or code."""
    test_every: Count = 1
    """Test after every so many epochs, and after the last."""
    test_batch_size: Count | None = None
    """The samples in a test batch. By default between `batch_size` and 500: the larger the layers' outputs, the smaller
    the batch.
    """
    threads: Annotated[Count, Field(le=1024)] | None = None
    """torch's threads in each node. By default the cores, or a container's CPU quota, are divided among the nodes on
    the machine.
    """
    device: Device = "cpu"
    """`cpu`, `cuda`, `cuda:N` or `mps`."""
    checkpoint_seconds: Annotated[Number, Field(ge=0)] = 30.0
    """The time between checkpoints, and so the most work that a power cut can lose."""

    @property
    def rounds(self) -> int:
        return self.epochs * self.rounds_per_epoch

    def steps_for(self, samples: int) -> int:
        """A node's local steps in a round."""
        return self.local_steps or math.ceil(samples / (self.batch_size * self.rounds_per_epoch))

    def epoch_to_test(self, round: int) -> int | None:
        """The epoch that ends with this round, if the model is tested after it."""
        epoch, into_next = divmod(round, self.rounds_per_epoch)
        return epoch if epoch and not into_next and (epoch % self.test_every == 0 or epoch == self.epochs) else None

    @model_validator(mode="after")
    def _refuse_a_second_step_size(self) -> Self:
        if "lr" in (self.optimizer_arguments or {}):
            raise WrongKey("optimizer_arguments.lr", "give it as training.step_size")
        return self


class Data(Section):
    """Where the samples come from."""

    source: Annotated[Text, _SOURCE] = "mnist"
    """`mnist`, `torchvision:NAME`, the path of an image folder or an .npz file, or code. In a path, `{id}` stands for
    the node's id.
    """
    samples: Samples = 600
    """The size of each node's shard, where one data set is partitioned among the nodes."""
    split: Annotated[str, one_of("iid", "mixed", "classes", "dirichlet")] = "mixed"
    """How a data set is partitioned: `iid`, `mixed`, `classes` or `dirichlet`."""
    skewed: Ids | None = None
    """For the split `mixed`: the ids of the nodes that get few classes. By default each does with probability ½."""
    classes_per_node: Count = 2
    """For the split `classes`: how many classes each node gets."""
    alpha: Annotated[Number, Field(gt=0, le=10**6)] = 0.5
    """For the split `dirichlet`: the concentration. The smaller it is, the more the nodes differ."""
    root: Text | None = None
    """Where a torchvision data set is, or is downloaded to. By default `~/.cache/difffl`."""
    labels: Labels | None = None
    """The classes of the whole network: their names in order, or their count."""
    test: Text | None = None
    """Where the source is a path: the path of the test set, which may hold `{id}`."""
    test_share: Annotated[Number, Field(gt=0, lt=1)] = 0.2
    """Where the source is a path and there is no test set: the share of the samples to hold out as one."""
    image_size: Annotated[Count, Field(le=4096)] | None = None
    """The side, in pixels, of the square to which images are scaled. By default 64, except that a torchvision data set
    whose images all have one size keeps it.
    """
    workers: Annotated[Whole, Field(ge=0, le=256)] = 0
    """The DataLoader processes of each node."""
    check_scales: bool = True
    """`false` lets sites train together although their inputs are on very different scales."""

    @property
    def is_files(self) -> bool:
        return is_path(self.source)

    @property
    def is_partitioned(self) -> bool:
        """Whether one data set is partitioned among the nodes, as opposed to each having its own."""
        return not code_name(self.source) and "{id}" not in self.source

    @property
    def unused_keys(self) -> set[str]:
        """The keys that mean nothing for this kind of source."""
        unused = set() if self.is_partitioned else set(PARTITION_KEYS)
        if not self.is_files:
            unused |= {"test", "test_share"}
        if not torchvision_name(self.source):
            unused |= {"root"} if self.is_files else {"root", "image_size"}
        return unused

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Self:
        if not self.is_partitioned:
            refuse_partition_keys(self, PARTITION_KEYS, "")
        elif self.is_files and "split" not in self.model_fields_set:
            raise WrongKey(
                "source", "put {id} in the path to give each node its own, or set data.split to partition it"
            )
        elif "{id}" in (self.test or ""):
            raise WrongKey("test", "a data set that is partitioned has one test set; remove {id}")
        for key in sorted(self.unused_keys & self.model_fields_set):
            if getattr(self, key) != Data.model_fields[key].default:
                raise WrongKey(key, f"the source {shown(self.source)} has no use for it")
        for key, split in (("skewed", "mixed"), ("classes_per_node", "classes"), ("alpha", "dirichlet")):
            if self.split != split and getattr(self, key) != Data.model_fields[key].default:
                raise WrongKey(key, f'only the split "{split}" uses it, and data.split is "{self.split}"')
        return self


def refuse_partition_keys(section: Section, keys: Iterable[str], prefix: str) -> None:
    for key in keys:
        if key in section.model_fields_set and getattr(section, key) is not None:
            raise WrongKey(prefix + key, "each node has its own data, which is used whole; remove this key")


class Link(Section):
    """How models travel, and how long a node waits."""

    codec: Annotated[str, one_of("none", "bf16", "int8", "int4")] = "none"
    """How models are compressed on the wire: `none`, `bf16`, `int8` or `int4`."""
    timeout: Seconds = 30.0
    """The seconds of silence after which a neighbour is left out."""
    join_timeout: Seconds = 600.0
    """The seconds to wait for neighbours at the start, or after losing them all."""
    deadline: Seconds = 3600.0
    """The seconds that a neighbour may work on one round before the node goes on without it."""
