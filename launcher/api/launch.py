"""`difffl.launch`, for scripts and notebooks."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

from difffl.launcher.api.given_code import fingerprint, used_objects
from difffl.launcher.backends.local.worker import WorkerBackend
from difffl.launcher.report.background import reporting
from difffl.launcher.run.launching import launch_run
from difffl.launcher.run.results import Result
from difffl.node.common.files import read_json
from difffl.node.config.code import GIVEN_PREFIX
from difffl.node.config.sections import PARTITION_KEYS
from difffl.node.config.topology_file import parse_topology
from difffl.node.errors import Failure, Mistake
from difffl.node.runtime.process import with_threads
from difffl.node.runtime.signals import Stop

if TYPE_CHECKING:
    from networkx import Graph
    from torch import nn


def launch(
    topology: "str | os.PathLike[str] | Mapping[str, Any] | Graph",
    model: "Callable[[], nn.Module] | str | None" = None,
    data: Callable[[str], tuple[Any, Any]] | str | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    report: bool = True,
) -> Result:
    """Trains a network on this machine, with one process a node, as `difffl-launch` does.

    `topology` is a file, its contents, or a networkx graph. `model` and `data` replace its `model` and
    `data.source`. `settings` replaces others by dotted key, as in `{"training.epochs": 3}`; wherever a setting names
    code, the function or class itself will do. `out` is the run folder, by default a new one under `runs/`.
    `progress=False` prints nothing, and `report=False` leaves no report.html in the run folder.

    Raises `Mistake` for a wrong setting or wrong data, and `Failure` if a node does not reach the last round.
    """
    document, file = _document(topology)
    given = {"model": model, "data.source": data}
    overrides = dict(settings or {}) | {key: value for key, value in given.items() if value is not None}
    with tempfile.TemporaryDirectory(prefix="difffl-") as scratch:
        overrides = {key: _as_setting(value, key, Path(scratch)) for key, value in overrides.items()}
        if callable(data):
            document = _without_partition_keys(document)
        parsed = parse_topology(document, file, overrides, origin="settings")
        parsed = with_threads(parsed, nodes_here=len(parsed.running))
        with Stop().listening_for_ctrl_c() as stop, reporting(report, is_quiet=not progress) as reporter:
            backend = WorkerBackend(stop)
            result = launch_run(parsed, Path(out) if out else None, backend, not progress, reporter)
    if stop.is_requested:
        raise KeyboardInterrupt(f"the same call with out={str(result.folder)!r} continues the run")
    if backend.failure:
        raise backend.failure
    if not result.is_complete:
        errors = [f"node {id}: {each.error}" for id, each in result.nodes.items() if each.error]
        raise Failure("\n".join([f"the run in {result.folder} did not reach its last round", *errors]))
    return result


def _document(topology: Any) -> tuple[Any, Path]:
    if isinstance(topology, str | os.PathLike):
        return read_json(Path(topology)), Path(topology)
    if isinstance(topology, Mapping):
        return dict(topology), Path("topology")
    import networkx as nx

    from difffl.launcher.tools.graphs import node_link

    if not isinstance(topology, nx.Graph):
        raise Mistake(f"a topology is a file, a dict or a networkx graph, not a {type(topology).__name__}")
    return node_link(topology), Path("graph")


def _without_partition_keys(document: Any) -> Any:
    """The file's `samples` and `split` were for the source that the function replaces."""
    if not isinstance(document, dict) or not isinstance(section := document.get("data"), dict):
        return document
    return document | {"data": {key: value for key, value in section.items() if key not in PARTITION_KEYS}}


def _as_setting(value: Any, key: str, scratch: Path) -> Any:
    """A function becomes a code file in `scratch`, which is how every other launch names one."""
    if isinstance(value, list | tuple):
        return [_as_setting(each, f"{key}_{at}", scratch) for at, each in enumerate(value)]
    if isinstance(value, Mapping):
        return {name: _as_setting(each, f"{key}.{name}", scratch) for name, each in value.items()}
    if key == "training.optimizer" and getattr(value, "__module__", "").startswith("torch.optim"):
        return value.__name__
    if isinstance(value, os.PathLike):
        return f"{Path(value).absolute()}"
    if not callable(value):
        return value
    if key == "model" and not isinstance(value, type) and hasattr(value, "state_dict"):
        raise Mistake("model: this is a model; pass a function that returns one, such as `lambda: model`")
    name = getattr(value, "__name__", "")
    name = name if name.isidentifier() else "function"
    file = scratch / f"{GIVEN_PREFIX}{key.replace('.', '_')}.py"
    try:
        file.with_suffix(".bin").write_bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise Mistake(f"{key}: it cannot be sent to the nodes' processes: {error}") from None
    file.with_suffix(".json").write_text(json.dumps(used_objects(value, is_data=key == "data.source")))
    # The file's contents are what goes into the run's identity.
    file.write_text(
        f"# {fingerprint(value)}\n"
        "import pathlib, cloudpickle\n"
        f"{name} = cloudpickle.loads(pathlib.Path(__file__).with_suffix('.bin').read_bytes())\n",
        encoding="utf-8",
    )
    return f"{file}:{name}"
