"""Models out of a run folder."""

import unicodedata
from collections.abc import Callable
from os import PathLike
from pathlib import Path

import torch
from torch import nn

from difffl.node.common.seeds import random_state, restore_random_state
from difffl.node.config.code import (
    GIVEN_PREFIX,
    code_digest,
    code_file,
    is_library,
    keeping_the_callers_modules,
    named_code,
)
from difffl.node.config.identity import stored_code
from difffl.node.config.topology import Topology
from difffl.node.config.topology_file import parse_topology, read_stored_topology
from difffl.node.errors import Mistake, listing
from difffl.node.learning.models import build_model, is_sized_from_data
from difffl.node.storage.folder import NODES, TOPOLOGY, NodeFolder
from difffl.node.storage.inputs import changed_code
from difffl.node.storage.record import Record
from difffl.node.storage.tensors import Damaged
from difffl.node.storage.weights import read_model

Model = nn.Module | Callable[[], nn.Module] | str

_REMEDY = "pass the function that makes the model: load_model(..., model=function)"


def load_model(run: str | PathLike[str], node: str | int | None = None, *, model: Model | None = None) -> nn.Module:
    """A node's final model, on the CPU and in eval mode. `run` is a run folder, or one node's folder in it.

    Without `node`, it is that of the node with the most neighbours, preferring `finished` to `degraded`. `model` is
    a module to load into, or what makes one. It is needed only where the run's own function cannot be found.
    """
    folder, record = _choose(Path(run), node)
    if folder.model in folder.damage(record):
        raise Mistake(f"{folder.model} is damaged; the command that made the run writes it again from its checkpoint")
    cpu = torch.device("cpu")
    callers = random_state(cpu)
    try:
        with keeping_the_callers_modules():
            module = model if isinstance(model, nn.Module) else _build(folder, record, model)
    finally:
        restore_random_state(callers, cpu)
    try:
        read_model(folder.model, module)
    except (Damaged, KeyError, ValueError, RuntimeError) as error:
        raise Mistake(f"{folder.model} cannot be loaded into the model: {error}") from None
    return module.eval()


def _choose(run: Path, node: str | int | None) -> tuple[NodeFolder, Record]:
    if (whole := run.resolve()).parent.name == NODES and not (run / NODES).is_dir():
        run, node = whole.parent.parent, whole.name
    records = {each.name: NodeFolder(run, each.name).recover_record() for each in sorted((run / NODES).glob("*/"))}
    # A run that was extended and then stopped still has the model of its earlier end.
    done = {id: record for id, record in records.items() if record and record.has_reached(record.epochs)}
    if not done:
        cause = "no node has reached the last round; continue the run" if records else "it is not a run folder"
        raise Mistake(f"{run} holds no final model: {cause}")
    if node is None:
        topology = read_stored_topology(NodeFolder(run, min(done)) / TOPOLOGY)
        ids = [id for id in topology.running if id in done]
        id = min(ids, key=lambda id: (done[id].status != "finished", -len(topology.neighbours(id))))
    elif (id := unicodedata.normalize("NFC", str(node))) not in done:
        raise Mistake(f"{run} has no final model of node {node}; it has those of {listing(done)}")
    return NodeFolder(run, id), done[id]


def _build(folder: NodeFolder, record: Record, model: Callable[[], nn.Module] | str | None) -> nn.Module:
    if callable(model):
        return model()
    topology = read_stored_topology(folder / TOPOLOGY)
    if model:
        topology = parse_topology(topology.document(), Path("load_model"), {"model": model}, origin="load_model:")
    if is_sized_from_data(topology):
        if not record.sizing:
            raise Mistake(f"the run in {folder.run} did not train a built-in model; {_REMEDY}")
        return build_model(topology, folder.id, record.sizing)
    return build_model(topology if model else _with_its_code(topology, folder.run, record), folder.id, None)


def _with_its_code(topology: Topology, run: Path, record: Record) -> Topology:
    """The code is where it was when the node ran or, for a folder copied from a device, in the current folder."""
    code = named_code(topology)["model"]
    if Path(code.place).is_absolute() and Path(code.place).name.startswith(GIVEN_PREFIX):
        # That file went with the launch, so whatever has its place in the temporary folder now is someone else's.
        raise Mistake(f"the run's model was given to difffl.launch; {_REMEDY}")
    changed: list[str] = []
    for base in (run / record.code_folder, Path()):
        topology.located_at(base / TOPOLOGY)
        # Someone else's run folder must not be able to bring code of its own along.
        place = topology.folder / (code.place if code.is_file else code.place.replace(".", "/"))
        if any(each.resolve().is_relative_to(run.resolve()) for each in (topology.folder, place)):
            raise Mistake(f"code inside a run folder is never run; {_REMEDY}")
        try:
            file = code_file(topology, "model")
        except Mistake:
            continue
        # Other code may make another network that takes the same weights. A library's is its maker's to keep.
        is_same = is_library(str(file)) or stored_code(record.identity, "model")[1] == code_digest(file)
        own = changed_code(topology, record.inputs.code) if record.inputs else []
        if is_same and not own:
            return topology
        changed = changed or [str(file)] * (not is_same) + own
    if changed:
        remedy = f'if it still makes the same network, say so: load_model(..., model="{file}:{code.name}")'
        raise Mistake(f"{listing(changed, 4)} is not as it was in the run; {remedy}")
    raise Mistake(f'the code of the model, "{code.name}", is no longer at hand; {_REMEDY}')
