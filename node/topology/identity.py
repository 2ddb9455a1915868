"""What makes two runs the same run, as flat text that can be compared and quoted."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from difffl.node.errors import listing
from difffl.node.topology.code import code_file, named_code
from difffl.node.topology.settings import Topology

Identity = dict[str, str]

_FREE_TO_CHANGE = {
    *(f"training.{key}" for key in ("epochs", "threads", "device", "checkpoint_seconds", "test_batch_size")),
    *(f"data.{key}" for key in ("root", "test", "workers", "check_scales")),
}


def shared_identity(topology: Topology) -> Identity:
    """What neighbours must agree on, whatever code each site runs."""
    # Unset keys are left out, so a later setting that is unset by default changes no stored identity.
    settings = topology.document()
    sections = ("algorithm", "training", "data")
    values = {f"{name}.{key}": value for name in sections for key, value in settings[name].items()}
    values |= {f"training.metrics[{index}]": each for index, each in enumerate(values.pop("training.metrics"))}
    values |= {"model": topology.model, "link.codec": topology.link.codec, "seed": topology.seed}
    values |= {key: code.name for key, code in named_code(topology).items()}
    if "model" in named_code(topology):
        values["model"] = "own code"
    if topology.data.is_files or not topology.data.is_dealt:
        values["data.source"] = "own data"
    if not topology.data.is_dealt:
        values.pop("data.test_share", None)
    values |= {"nodes": list(topology.by_id), "edges": topology.adjacency}
    for key in ("classes", "samples", "step_size"):
        values[f"the nodes' own {key}"] = {node["id"]: node[key] for node in settings["nodes"] if key in node} or None
    return {key: _brief(value) for key, value in values.items() if key not in _FREE_TO_CHANGE and value is not None}


def run_identity(topology: Topology) -> Identity:
    """What a run folder must agree with to be continued."""
    identity = shared_identity(topology)
    if topology.data.is_files:
        identity["data.test_share"] = _brief(topology.data.test_share)
    for key, code in named_code(topology).items():
        # Git changes line endings between systems.
        contents = code_file(topology, key).read_bytes().replace(b"\r\n", b"\n")
        identity[key] = f"{code.name} in code {digest(contents)}"
    return identity


def differences(here: Mapping[str, str], there: Mapping[str, str]) -> str:
    """Empty where they agree."""
    return listing(
        (
            f"{key} is {here.get(key, 'unset')} here and {there.get(key, 'unset')} there"
            for key in {**here, **there}
            if here.get(key) != there.get(key)
        ),
        most=4,
    )


def digest(contents: bytes | memoryview) -> str:
    return f"#{hashlib.sha256(contents).hexdigest()[:16]}"


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, sort_keys=True)
    return text if len(text) <= 40 else digest(text.encode())
