"""The settings of a run, or those in which several differ."""

import json
from collections.abc import Sequence
from pathlib import Path

from difffl.launcher.report.page import Section, Table
from difffl.launcher.report.runs import RunHistory, counted
from difffl.launcher.report.sheets import Sheet
from difffl.node.topology.identity import digest, shared_identity

_OWN = "the nodes' own "


def settings_section(runs: Sequence[RunHistory]) -> Section:
    settings = [_settings(run) for run in runs]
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


def _settings(run: RunHistory) -> dict[str, str]:
    topology, identity = run.topology, shared_identity(run.topology)
    values = {}
    for name, section in topology.document().items():
        if isinstance(section, dict):
            values |= {f"{name}.{key}": value for key, value in section.items()}
        elif not isinstance(section, list) and name != "format":
            values[name] = section
    values["training.epochs"] = run.epochs
    values |= {key: value for key, value in identity.items() if key.startswith(_OWN)}
    links = sum(map(len, topology.adjacency.values())) // 2
    mark = digest((identity["nodes"] + identity["edges"]).encode())[:7]
    texts = {"graph": f"{counted(len(topology.nodes), 'node')}, {counted(links, 'link')} ({mark})"}
    texts |= {
        key: each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for key, each in values.items()
    }
    # Two runs may name the same file, with other code in it.
    record = next((node.record for node in run.nodes.values() if node.record), None)
    for key, value in record.identity.items() if record else ():
        if " in code #" in value:
            texts[key] = f"{Path(texts.get(key, value)).name} (code #{value.rpartition('#')[2][:6]})"
    return texts
