"""The settings of a run, or those in which several differ."""

import json
from collections.abc import Sequence
from pathlib import Path

from difffl.launcher.report.page import Section, Sheet, Table
from difffl.launcher.report.runs import RunHistory, counted
from difffl.node.config.code import digest
from difffl.node.config.identity import nodes_own, stored_code


def settings_section(runs: Sequence[RunHistory]) -> Section:
    settings = [_settings(run) for run in runs]
    # A digest is added only where it is all that tells two graphs apart.
    graphs = [_graph_digest(run) for run in runs]
    if len(set(graphs)) > len({each["graph"] for each in settings}):
        for each, graph in zip(settings, graphs, strict=True):
            each["graph"] += f" ({graph[:7]})"
    keys = dict.fromkeys(key for each in settings for key in each)
    rows = [[key, *(each.get(key, "unset") for each in settings)] for key in keys]
    if len(runs) == 1:
        return Section("Settings", [Table(["setting", "value"], rows)], is_folded=True)
    columns = ["setting", *(run.name for run in runs)]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    shared = Table(["setting", "value"], [row[:2] for row in rows if len(set(row[1:])) == 1])
    return Section(
        "Settings that differ",
        [
            Table(columns, differing) if differing else "None do.",
            Sheet("settings", columns, rows),
            Section("Settings in common", [shared], is_folded=True),
        ],
    )


def _graph_digest(run: RunHistory) -> str:
    return digest(json.dumps(run.topology.adjacency).encode())


def _settings(run: RunHistory) -> dict[str, str]:
    topology = run.topology
    values: dict[str, object] = {}
    for name, section in topology.document().items():
        if isinstance(section, dict):
            values |= {f"{name}.{key}": value for key, value in section.items()}
        elif not isinstance(section, list) and name != "format":
            values[name] = section
    values["training.epochs"] = run.epochs
    values |= nodes_own(topology)
    texts = {"graph": f"{counted(len(topology.nodes), 'node')}, {counted(run.links, 'link')}"}
    texts |= {
        key: each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for key, each in values.items()
    }
    # Two runs may name the same file, with other code in it.
    identity = next((node.record.identity for node in run.nodes.values() if node.record), {})
    for key, value in identity.items():
        if file_digest := stored_code(identity, key)[1]:
            texts[key] = f"{Path(texts.get(key, value)).name} (code {file_digest[:7]})"
    return texts
