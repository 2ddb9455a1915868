"""The Compose file of a topology."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import yaml

from difffl.launcher.backends.base import DEFAULT_RESTARTS, SECONDS_TO_SAVE
from difffl.launcher.compose.mounts import Mounts, literal, writable
from difffl.launcher.compose.places import CONTROL, OUT, default_run, key_folder, service_name
from difffl.node.config.code import code_file, named_code
from difffl.node.config.topology import Topology
from difffl.node.errors import Mistake
from difffl.node.storage.folder import NODES

HEADING = "# Written by `difffl compose`."
_ADVICE = "Put changes of your own in an override file. docs/reference/containers.md explains it."
_PROGRAM = ["python", "-m", "difffl.launcher.compose.services"]
_USER = "${DIFFFL_UID:-1000}"
_BUILD_ARGUMENTS = ("DIFFFL_BASE_IMAGE", "DIFFFL_TORCH_INDEX", "DIFFFL_PACKAGE_INDEX")

_EVERY_SERVICE = {
    "image": "difffl-${COMPOSE_PROJECT_NAME}",
    "pull_policy": "never",
    "entrypoint": _PROGRAM,
    "init": True,
    "cap_drop": ["ALL"],
    "security_opt": ["no-new-privileges:true"],
    "stop_grace_period": f"{SECONDS_TO_SAVE}s",
}


@dataclass(frozen=True)
class ComposeOptions:
    """What the topology file does not say."""

    project: Path
    """The folder that the Compose file will be in."""
    source: Path | str
    """difffl's own source, as a folder or a Git URL."""
    assignments: Sequence[str] = ()
    data: Sequence[str] = ()
    packages: Sequence[str] = ()
    has_internet: bool = False


def compose_text(topology: Topology, options: ComposeOptions) -> str:
    _refuse_what_cannot_run(topology)
    text = yaml.dump(_document(topology, options), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
    return f"{HEADING} {_ADVICE}\n{text}"


def _refuse_what_cannot_run(topology: Topology) -> None:
    topology.require_separate_sites()
    for id in topology.running:
        if (device := topology.device(id)) != "cpu":
            raise topology.mistake(
                "device", f'node {id} is to use "{device}", but the image has torch for the CPU only'
            )
    for key, name in named_code(topology).items():
        if name.is_file and code_file(topology, key) and Path(name.place).is_absolute():
            raise topology.mistake(key, f"name {name.place} relative to the topology file, so that containers find it")


def _document(topology: Topology, options: ComposeOptions) -> dict[str, Any]:
    mounts = Mounts(topology, options.project, options.data)
    run = f"runs/${{DIFFFL_RUN:-{default_run(topology.file)}}}"
    file = mounts.from_project(topology.folder.resolve() / topology.file.name)
    arguments = [literal(file), "--out", run, *(f"--set={literal(each)}" for each in options.assignments)]
    seen = [mounts.settings_and_code(), writable("./runs", literal(mounts.inside(options.project / "runs")))]
    seen.append({"type": "volume", "source": "control", "target": str(CONTROL)})
    # They are root only to hand files from the host's user to the nodes' and back.
    keeper = _EVERY_SERVICE | {
        "user": "0:0",
        "cap_add": ["CHOWN", "DAC_OVERRIDE"],
        "network_mode": "none",
        "working_dir": literal(mounts.inside(options.project)),
    }
    node = _EVERY_SERVICE | {
        "user": f"{_USER}:{_USER}",
        "restart": f"on-failure:{DEFAULT_RESTARTS}",
        "depends_on": ["report"],
    }
    services = {
        "setup": {
            "<<": keeper,
            "build": _build(options, mounts),
            "pull_policy": "build",
            "command": ["setup", *arguments, "--uid", _USER],
            "volumes": [*seen, *map(_key_volume, topology.running)],
        },
        "report": {
            "<<": keeper,
            "depends_on": {"setup": {"condition": "service_completed_successfully"}},
            "command": ["report", *arguments],
            "volumes": [dict(each) for each in seen],
        },
    }
    for id in topology.running:
        own = literal(f"{NODES}/{id}")
        volumes = [f"control:{CONTROL}:ro", f"{_key_volume(id)}:ro", writable(f"./{run}/{own}", f"{OUT}/{own}")]
        command = ["node", f"--id={literal(id)}"]
        services[service_name(id)] = {"<<": node, "command": command, "volumes": [*volumes, *mounts.data(id)]}
    return {
        "x-keeper": keeper,
        "x-node": node,
        "services": services,
        "networks": {"default": {"internal": not options.has_internet}},
        "volumes": {"control": {}} | {f"{service_name(id)}-key": {} for id in topology.running},
    }


def _build(options: ComposeOptions, mounts: Mounts) -> dict[str, Any]:
    # An argument without a value is taken from the environment, or else left to the Dockerfile.
    packages = [f"DIFFFL_EXTRA_PACKAGES={literal(' '.join(options.packages))}"] if options.packages else []
    context = mounts.from_project(options.source) if isinstance(options.source, Path) else options.source
    return {"context": literal(context), "args": [*_BUILD_ARGUMENTS, *packages]}


def _key_volume(id: str) -> str:
    return f"{service_name(id)}-key:{key_folder(id)}"


class _Dumper(yaml.SafeDumper):
    """Lays a service out on a few lines, and writes what services share once."""

    def ignore_aliases(self, data: object) -> bool:
        return not (isinstance(data, dict) and "image" in data)

    def generate_anchor(self, node: yaml.Node) -> str:
        return "node" if any(key.value == "restart" for key, _ in node.value) else "keeper"

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        node = super().represent_mapping(tag, mapping, flow_style="target" in mapping)
        for key, value in node.value:
            if key.value == "<<":
                key.tag = "tag:yaml.org,2002:merge"
            if isinstance(value, yaml.SequenceNode):
                value.flow_style = key.value != "volumes"
        return node


def find_source(given: str | None) -> Path | str:
    """A folder with the Dockerfile, or a Git URL."""
    if given and ("://" in given or given.startswith("git@")):
        return given
    if given:
        if not _is_source(Path(given)):
            raise Mistake(f"--source: {given} is not a clone of difffl")
        return Path(given).resolve()
    if _is_source(checkout := Path(__file__).resolve().parents[2]):
        return checkout
    # pip notes where a package came from, unless that was an index.
    origin = json.loads(distribution("difffl").read_text("direct_url.json") or "{}")
    url = urlsplit(origin.get("url", ""))
    if url.scheme == "file" and _is_source(clone := Path(url2pathname(url.path))):
        return clone.resolve()
    raise Mistake("the image is built from difffl's source; name a clone of it, or its Git URL, with --source")


def _is_source(folder: Path) -> bool:
    return (folder / "Dockerfile").is_file() and (folder / "src/difffl").is_dir()
