"""Numbers as CSV that a spreadsheet opens, and in which it runs nothing."""

import csv
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

Cell = str | float | None

_STARTS_A_FORMULA = ("=", "+", "-", "@")


@dataclass(frozen=True)
class Sheet:
    """Numbers to be saved as a CSV file."""

    name: str
    """The stem of its file."""
    columns: Sequence[str]
    rows: Iterable[Sequence[Cell]]
    """Read once."""


def write_csv(file: Path, sheet: Sheet) -> None:
    """Text is quoted and numbers are not. Excel takes a file for UTF-8 only if it has a byte-order mark."""
    with file.open("w", encoding="utf-8-sig", errors="replace", newline="") as opened:
        writer = csv.writer(opened, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_inert, sheet.columns))
        writer.writerows(map(_inert, row) for row in sheet.rows)


def _inert(cell: Cell) -> Cell:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_STARTS_A_FORMULA) else cell
