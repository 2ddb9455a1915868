"""A topology file as a whole: its nodes, its graph and its sections. docs/reference/settings.md lists the keys."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, model_validator

from difffl.node.config.sections import (
    CENTRALIZED,
    Algorithm,
    Data,
    Device,
    Link,
    Samples,
    Text,
    Training,
    refuse_partition_keys,
)
from difffl.node.config.values import (
    HostAndPort,
    NodeId,
    PublicKey,
    Section,
    StepSize,
    Whole,
    WrongKey,
    code_or_one_of,
    node_id,
    shown,
    torchvision_name,
)
from difffl.node.errors import Mistake, listing, suggestion

FORMAT = 1
MAX_NODES = 10_000
MAX_EDGES = 200_000


def _known_format(version: int) -> int:
    if version != FORMAT:
        raise ValueError(f"this difffl reads format {FORMAT}, not {version}; upgrade difffl")
    return version


def _pair(edge: object) -> object:
    if not isinstance(edge, list | tuple) or len(edge) != 2:
        raise ValueError(f"an edge is a pair of ids, such as [1, 2], not {shown(edge)}")
    return edge


Changes = dict[str, Any]
Format = Annotated[Whole, AfterValidator(_known_format)]
Edge = Annotated[tuple[NodeId, NodeId], BeforeValidator(_pair)]
_BARE_ID = BeforeValidator(lambda entry: entry if isinstance(entry, dict | Section) else {"id": node_id(entry)})


class Member(Section):
    """Someone who may hold a key: a watcher or a node."""

    id: NodeId
    """A whole number or a name."""
    public_key: PublicKey | None = None
    """The public half of its key, which `difffl keys` enters. It is needed only on separate devices."""


class Node(Member):
    """One site, and the settings that it has for itself."""

    address: HostAndPort | None = None
    """`host:port`, where the others reach it. It is needed only on separate devices."""
    watch_port: Annotated[Whole, Field(ge=1, lt=2**16)] | None = None
    """Where watchers reach it. By default its port plus 1000, or minus 1000 if its port is above 64535."""
    classes: Annotated[tuple[Annotated[Whole, Field(ge=0)], ...], Field(min_length=1, fail_fast=True)] | None = None
    """Where one data set is partitioned: the classes that its shard is drawn from, whatever `data.split` says."""
    samples: Samples | None = None
    """Where one data set is partitioned: the size of its shard, in place of `data.samples`."""
    step_size: StepSize | None = None
    """Its own learning rate, in place of `training.step_size`."""
    device: Device | None = None
    """Its own device, in place of `training.device`."""
    data: Text | None = None
    """The path of its own data, in place of a `data.source` that holds `{id}`."""


class Topology(Section):
    """A whole run. Every node reads the same one."""

    format: Format = FORMAT
    """The version of the file's layout."""
    nodes: Annotated[tuple[Annotated[Node, _BARE_ID], ...], Field(min_length=1, max_length=MAX_NODES, fail_fast=True)]
    """The nodes. Each is an id, or an object with the keys of a node."""
    edges: Annotated[tuple[Edge, ...], Field(max_length=MAX_EDGES, fail_fast=True)]
    """The links between neighbours, as pairs of ids. They have no direction, and must connect all the nodes."""
    algorithm: Algorithm = Algorithm()
    training: Training = Training()
    model: Annotated[str, code_or_one_of("mlp", "cnn", also=(torchvision_name,), like='"torchvision:resnet18", ')] = (
        "mlp"
    )
    """`mlp`, `cnn`, `torchvision:NAME`, or code that returns a `torch.nn.Module`."""
    data: Data = Data()
    link: Link = Link()
    watchers: Annotated[tuple[Annotated[Member, _BARE_ID], ...], Field(max_length=MAX_NODES, fail_fast=True)] = ()
    """Who may use `difffl watch`. Each is an id, or an object with `id` and `public_key`."""
    seed: Whole = 0
    """Decides the shards, the first model and the order of the batches."""

    _file: Path = PrivateAttr(Path("topology.json"))
    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    @property
    def file(self) -> Path:
        """Where it was read from, as the user typed it."""
        return self._file

    @property
    def folder(self) -> Path:
        """What the file's paths are relative to."""
        return self._folder

    def located_at(self, file: Path) -> Self:
        self._file, self._folder = file, file.absolute().parent
        return self

    def changed(self, sections: Mapping[str, Changes], nodes: Mapping[str, Changes] | None = None) -> Self:
        """A checked copy with some keys of some sections and nodes replaced."""
        document = self.document()
        document |= {name: document[name] | changes for name, changes in sections.items()}
        for node in document["nodes"]:
            node |= (nodes or {}).get(node["id"], {})
        copy = self.model_validate(document)
        copy._file, copy._folder = self._file, self._folder
        return copy

    @cached_property
    def by_id(self) -> dict[str, Node]:
        return {node.id: node for node in self.nodes}

    @cached_property
    def adjacency(self) -> dict[str, list[str]]:
        return _adjacency(list(self.by_id), self.edges)

    @cached_property
    def owners(self) -> dict[str, list[str]]:
        """For each process of the run, the nodes whose data it trains on. Only `centralized` pools them."""
        ids = list(self.by_id)
        return {CENTRALIZED: ids} if self.algorithm.strategy == CENTRALIZED else {id: [id] for id in ids}

    @property
    def running(self) -> list[str]:
        """The ids of the processes that make up the run."""
        return list(self.owners)

    @cached_property
    def is_pooled(self) -> bool:
        return self.running != list(self.by_id)

    def require_separate_sites(self) -> None:
        if self.is_pooled:
            raise self.mistake("algorithm.strategy", f'"{CENTRALIZED}" is a baseline for local launches only')

    def node(self, id: str) -> Node:
        """A process's own settings."""
        return Node(id=id) if self.is_pooled else self.by_id[id]

    def neighbours(self, id: str) -> list[str]:
        """Those with whom a node exchanges, in the order of `nodes`."""
        return self.adjacency[id] if self.algorithm.exchanges else []

    def step_size(self, id: str) -> float:
        own = self.node(id).step_size
        return self.training.step_size if own is None else own

    def device(self, id: str) -> str:
        return self.node(id).device or self.training.device

    def data_path(self, owner: str) -> str:
        """As the file spells it, where the source is a path."""
        return self.by_id[owner].data or self.data.source

    def path(self, template: str, id: str = "") -> Path:
        """Where a path of the file leads for one node."""
        return self.folder / Path(template.replace("\\", "/")).expanduser().as_posix().replace("{id}", id)

    def find(self, typed: str | int, among: Iterable[Member] | None = None) -> str:
        """The id that a user typed, as the file has it."""
        ids = [member.id for member in (self.nodes if among is None else among)]
        try:
            if (found := node_id(typed)) in ids:
                return found
        except ValueError as error:
            raise Mistake(str(error)) from None
        raise Mistake(f"{self.file}: no id {shown(found)}{suggestion(found, ids) or f'; it has {listing(ids)}'}")

    def mistake(self, key: str, problem: str) -> Mistake:
        return Mistake(f"{self.file}: {key}: {problem}")

    def document(self) -> dict[str, Any]:
        """The settings in force, as a topology file that gives the same run."""
        return self.model_dump(mode="json", exclude_none=True, exclude={"data": self.data.unused_keys})

    @model_validator(mode="after")
    def _check_members(self) -> Self:
        members = [(f"nodes[{index}]", node) for index, node in enumerate(self.nodes)]
        watchers = [(f"watchers[{index}]", watcher) for index, watcher in enumerate(self.watchers)]
        for key in ("id", "public_key", "address"):
            owners: dict[str, str] = {}
            for place, member in [*members, *watchers]:
                if (value := getattr(member, key, None)) is None:
                    continue
                first = owners.setdefault(value if key == "public_key" else value.casefold(), place)
                if first != place:
                    case = " (letter case does not tell ids apart)" if key == "id" else ""
                    raise WrongKey(f"{place}.{key}", f"{shown(value)} is also the {key} of {first}{case}")
        for place, node in members:
            if not self.data.is_partitioned:
                refuse_partition_keys(node, ("classes", "samples"), f"{place}.")
            if node.data and (self.data.is_partitioned or not self.data.is_files):
                raise WrongKey(f"{place}.data", 'it replaces a path for each node; set data.source to "data/{id}" too')
        return self

    @model_validator(mode="after")
    def _check_graph(self) -> Self:
        for index, edge in enumerate(self.edges):
            self._require_nodes(f"edges[{index}]", edge)
            if edge[0] == edge[1]:
                raise WrongKey(f"edges[{index}]", f"joins {shown(edge[0])} to itself")
        self._require_nodes("data.skewed", self.data.skewed or ())
        self._require_nodes("algorithm.liars", self.algorithm.liars or ())
        if len(parts := _connected_parts(self.adjacency)) > 1:
            named = listing(f"[{listing(part)}]" for part in parts)
            raise WrongKey("edges", f"the graph is not connected; its {len(parts)} parts are {named}")
        return self

    def _require_nodes(self, key: str, ids: Iterable[str]) -> None:
        for id in ids:
            if id not in self.by_id:
                raise WrongKey(key, f"{shown(id)} is not in nodes{suggestion(id, self.by_id)}")


def _adjacency(ids: Sequence[str], edges: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Each node's neighbours, in the order of `ids`."""
    position = {node: index for index, node in enumerate(ids)}
    around: dict[str, set[str]] = {node: set() for node in ids}
    for one, other in edges:
        around[one].add(other)
        around[other].add(one)
    return {node: sorted(others, key=position.__getitem__) for node, others in around.items()}


def _connected_parts(graph: Mapping[str, Sequence[str]]) -> list[list[str]]:
    """Importing networkx would double the time to a file's first error."""
    seen: set[str] = set()
    found = []
    for start in graph:
        if start in seen:
            continue
        seen.add(start)
        part = [start]
        for node in part:
            fresh = [other for other in graph[node] if other not in seen]
            seen.update(fresh)
            part += fresh
        found.append(part)
    return found
