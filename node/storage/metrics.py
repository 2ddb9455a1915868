"""metrics.jsonl: a line for each epoch after which the node tested its model."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from difffl.node.common.files import flush_to_disk, replace_text, writing
from difffl.node.learning.summaries import Scores


class Place(BaseModel):
    """When a test was made."""

    epoch: int
    round: int


class Line(Scores, Place):
    """A test's scores, with the node's running totals at that time."""

    bytes_sent: int
    bytes_sent_to: dict[str, int]
    weights: dict[str, float]
    missing: dict[str, str]
    missed_rounds: int
    left_out: dict[str, int] = {}
    """How many rounds the guard has left each neighbour out of."""
    seconds: dict[str, float]


def parse_lines(contents: bytes) -> Iterator[Line]:
    """Leaves out a line that a power cut tore."""
    for text in contents.splitlines():
        with suppress(ValidationError):
            yield Line.model_validate_json(text)


def read_lines(file: Path) -> list[Line]:
    return list(parse_lines(file.read_bytes())) if file.exists() else []


class MetricsLog:
    """A node's metrics.jsonl, in which no epoch stands twice."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.last = next(reversed(read_lines(self._path)), None)
        self._is_inherited = path.exists()

    def add(self, line: Line) -> None:
        """An epoch that is done again takes the place of the earlier attempt, and of all that followed it."""
        if self._is_inherited:
            kept = [each for each in read_lines(self._path) if each.epoch < line.epoch]
            replace_text(self._path, "".join(f"{each.model_dump_json()}\n" for each in [*kept, line]))
        else:
            with writing(self._path), self._path.open("ab") as file:
                file.write(f"{line.model_dump_json()}\n".encode())
        self.last, self._is_inherited = line, False

    def contents(self) -> bytes:
        return self._path.read_bytes() if self._path.exists() else b""

    def restore(self, saved: bytes) -> None:
        """Makes the file start with the lines that a checkpoint holds of it."""
        if not (present := self.contents()).startswith(saved):
            lines = list(parse_lines(saved))
            lines += [each for each in parse_lines(present) if not lines or each.epoch > lines[-1].epoch]
            replace_text(self._path, "".join(f"{each.model_dump_json()}\n" for each in lines))
            self.last, self._is_inherited = next(reversed(lines), None), True

    def flush(self) -> None:
        with writing(self._path):
            flush_to_disk(self._path)
