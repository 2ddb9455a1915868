"""What went wrong, and to whom."""

from collections.abc import Iterator
from typing import NamedTuple

from difffl.launcher.report.page import Part, Section, Sheet, Table
from difffl.launcher.report.runs import RunHistory, counted
from difffl.launcher.run.results import NodeHistory
from difffl.node.errors import listing

_MOST_LOGS = 50
_WORDS = {
    "failed": "Failed",
    "unknown": "No folder of it is here",
    "interrupted": "Stopped before the last round, or still running",
    "liar": "Told to lie (algorithm.liars)",
    "unlearned": "Its data was not learned: no neighbour combined its model",
    "left out": "Left out by the guard against bad neighbours",
    "missing": "Missing from a neighbour's last round",
    "unheard": "Not heard from in time",
    "restarted": "Died and was restarted",
    "missed rounds": "Skipped rounds, or combined them without all its neighbours",
    "new data": "Went on with data that had changed",
    "unreadable": "Could not be read",
}
"""The gravest first."""


class Fault(NamedTuple):
    """One thing that befell a node."""

    node: str
    fault: str
    seen_by: str | None = None
    times: int | None = None
    detail: str | None = None


def faults_of(run: RunHistory) -> list[Fault]:
    kinds, place = list(_WORDS), {id: at for at, id in enumerate(run.nodes)}
    faults = [fault for node in run.nodes.values() for fault in _known_to(node, run)]
    return sorted(faults, key=lambda fault: (kinds.index(fault.fault), place.get(fault.node, -1)))


def faults_in_brief(run: RunHistory) -> str:
    nodes = {fault.node for fault in faults_of(run)}
    return counted(len(nodes), "node") if nodes else "none"


def faults_section(run: RunHistory, prefix: str) -> Section:
    faults = faults_of(run)
    accounts: dict[tuple[str, str], list[str]] = {}
    for fault in faults:
        accounts.setdefault((fault.fault, fault.node), []).append(_account(fault, run))
    # Nodes that met the same fate share a row.
    fates: dict[tuple[str, str], list[str]] = {}
    for (kind, node), each in accounts.items():
        fates.setdefault((kind, listing(each)), []).append(node)
    rows = [(listing(nodes), _WORDS[kind], account) for (kind, account), nodes in fates.items()]
    parts: list[Part] = [Table(["node", "what happened", "details"], rows)] if rows else ["None were recorded."]
    parts.append(Sheet(f"{prefix}faults", Fault._fields, faults))

    troubled = {fault.node: at for at, fault in reversed(list(enumerate(faults)))}
    logged = sorted((n for n in run.nodes.values() if n.log), key=lambda node: troubled.get(node.id, len(faults)))
    if logged:
        logs = Table(["node", "log.txt"], [(node.id, "\n".join(node.log)) for node in logged[:_MOST_LOGS]])
        which = f"{_MOST_LOGS} of {len(logged):,} logs" if len(logged) > _MOST_LOGS else counted(len(logged), "log")
        parts.append(Section(f"The last lines of {which}", [logs], is_folded=True))
    return Section("Faults", parts)


def _known_to(node: NodeHistory, run: RunHistory) -> Iterator[Fault]:
    record, status = node.record, run.status_of(node)
    if status in ("failed", "interrupted") or (status == "unknown" and not node.damage):
        yield Fault(node.id, status, detail=record.error if record else None)
    yield from (Fault(node.id, "unreadable", detail=what) for what in node.damage)
    if node.missed_rounds:
        yield Fault(node.id, "missed rounds", times=node.missed_rounds)
    if node.id in (run.topology.algorithm.liars or ()):
        yield Fault(node.id, "liar", detail=run.topology.algorithm.lie)
    elif node.last:  # Whom a liar leaves out says nothing about them.
        yield from (Fault(other, "left out", node.id, times) for other, times in node.last.left_out.items() if times)
    if latest := node.last if node.last and not (record and record.rounds >= node.last.round) else record:
        yield from (Fault(other, "missing", node.id, detail=why) for other, why in latest.missing.items())
    if record:
        yield from (Fault(other, "unheard", node.id, times) for other, times in record.missed_by.items())
        if record.unlearned_rounds:
            yield Fault(node.id, "unlearned", times=record.unlearned_rounds)
        if record.new_data_rounds:
            yield Fault(node.id, "new data", detail=f"in round {listing(record.new_data_rounds)}")
        if record.restarts:
            yield Fault(node.id, "restarted", times=record.restarts)


def _account(fault: Fault, run: RunHistory) -> str:
    if fault.seen_by and fault.times:
        return f"by {fault.seen_by} in {fault.times:,} of {counted(run.nodes[fault.seen_by].rounds, 'round')}"
    if fault.seen_by:
        return f"at {fault.seen_by} ({fault.detail})"
    if fault.times:
        return counted(fault.times, "time" if fault.fault == "restarted" else "round")
    return fault.detail or ""
