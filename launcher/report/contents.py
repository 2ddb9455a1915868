"""What a report holds, and in what order."""

import json
from collections.abc import Sequence
from pathlib import Path

from difffl.launcher.report.faults import faults_in_brief, faults_of, faults_section
from difffl.launcher.report.figures import size
from difffl.launcher.report.finding import find_runs
from difffl.launcher.report.graph import graph_section
from difffl.launcher.report.nodes import classes_section, nodes_section, time_section
from difffl.launcher.report.page import Facts, Section, Sheet, Table
from difffl.launcher.report.publishing import publish
from difffl.launcher.report.runs import RunHistory, counted
from difffl.launcher.report.scores import score_sections, spreads
from difffl.launcher.report.weights import weights_section
from difffl.node.config.code import digest
from difffl.node.config.identity import nodes_own, stored_code
from difffl.node.learning.summaries import score_text
from difffl.node.runtime.process import long_lived


def write_report(folders: Sequence[Path], file: Path) -> None:
    """For a process of our own, which this may fork."""
    with long_lived():
        runs = find_runs(folders)
    publish(_one_run(runs[0]) if len(runs) == 1 else _comparison(runs), file, may_fork=True)


def _one_run(run: RunHistory) -> Section:
    sections = [*score_sections([run], run.score), *_details(run, "")]
    sections.insert(0 if faults_of(run) else len(sections) - 1, faults_section(run, ""))
    return Section(run.name, [Facts(_facts(run, run.score)), _method(run), *sections, settings_section([run])])


def _comparison(runs: Sequence[RunHistory]) -> Section:
    scored = [run for run in runs if run.scores] or runs
    score = next((name for name in scored[0].scores if all(name in run.scores for run in scored)), scored[0].score)
    facts = [_facts(run, score) for run in runs]
    rows = [[run.name, *each.values()] for run, each in zip(runs, facts, strict=True)]
    each_run = [
        Section(run.name, [_method(run), faults_section(run, f"{at}-"), *_details(run, f"{at}-")], is_folded=True)
        for at, run in enumerate(runs, 1)
    ]
    return Section(
        f"{len(runs)} runs compared",
        [
            Table(["run", *facts[0]], rows, numeric=range(2, 7)),
            settings_section(runs),
            *score_sections(runs, score),
            Section("Each run", each_run),
        ],
    )


def _details(run: RunHistory, prefix: str) -> list[Section]:
    """`prefix` starts the names of their files."""
    sections = (graph_section, weights_section, classes_section, time_section, nodes_section)
    return [section(run, prefix) for section in sections]


def _facts(run: RunHistory, score: str) -> dict[str, str]:
    last = next(reversed(spreads(run, score)), None)
    count, total = last.nodes if last else 0, len(run.nodes)
    return {
        "status": run.status,
        f"mean {score}": score_text(score, last.mean if last else None),
        "lowest to highest": f"{score_text(score, last.lowest)} to {score_text(score, last.highest)}" if last else "-",
        "after epoch": f"{last.epoch if last else max(run.by_epoch, default=0):,} of {run.epochs:,}",
        "over nodes": f"{count:,}" if count == total else f"{count:,} of {total:,}",
        "sent in all": size(sum(node.bytes_sent for node in run.nodes.values())),
        "with faults": faults_in_brief(run),
    }


def _method(run: RunHistory) -> str:
    topology = run.topology
    method = Path(topology.algorithm.strategy).name
    method = method.capitalize() if method.isalpha() else method
    if run.exchanges:
        method += f" with {Path(topology.algorithm.weights).name} weights over {counted(run.links, 'link')}"
        method += f", sent as {topology.link.codec}" if topology.link.codec != "none" else ""
        method += ", with the guard on" if topology.algorithm.guard else ""
    else:
        method += " training, with no exchange"
    split = f", split {topology.data.split}" if topology.data.is_partitioned else ""
    source = topology.data.source if topology.data.is_files else Path(topology.data.source).name
    return f"{method}. Model {Path(topology.model).name}; data {source}{split}; seed {topology.seed}."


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
