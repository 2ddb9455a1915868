"""Facts about a site's data that neighbours compare before round 1, since no setting shows them."""

import json
import math
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, NamedTuple

from pydantic import Field

from difffl.node.config.code import digest
from difffl.node.errors import printable

_EXAMPLES = 16
_LONGEST_NAME = 40
_OCTAVES_APART = 5
"""After rounding, scales that are under 16 times apart are never so far, and those over 32 times always are."""


class ClassList(NamedTuple):
    """Stands for a list of class names of any length."""

    length: int
    digest: str
    examples: tuple[tuple[Annotated[int, Field(ge=0)], str], ...]
    """Labels with their names: the first ones, and others up to the last."""


class ProfileSummary(NamedTuple):
    """All of a profile that leaves the node."""

    classes: ClassList | None = None
    log2_scale: Annotated[int, Field(ge=-1074, le=1024)] | None = None


@dataclass(frozen=True)
class DataProfile:
    """What a node knows of its data. A fact is compared only where both neighbours have it."""

    classes: tuple[str, ...] | None = None
    """The names of the classes, in the order of their labels."""
    scale: float | None = None
    """The root mean square of the inputs."""

    @cached_property
    def summary(self) -> ProfileSummary:
        log2_scale = round(math.log2(self.scale)) if self.scale and 0 < self.scale < math.inf else None
        if not (names := self._names):
            return ProfileSummary(None, log2_scale)
        half, last = _EXAMPLES // 2, len(names) - 1
        spread = (half + (last - half) * step // (half - 1) for step in range(half))
        labels = range(len(names)) if len(names) <= _EXAMPLES else (*range(half), *spread)
        examples = tuple((label, _short(names[label])) for label in labels)
        return ProfileSummary(ClassList(len(names), digest(json.dumps(names).encode()), examples), log2_scale)

    def difference(self, theirs: ProfileSummary) -> str:
        """The sentence that says why the two sites cannot train together. Empty where they can."""
        ours = self.summary
        if ours.classes and theirs.classes and ours.classes.digest != theirs.classes.digest:
            return (
                f"the classes differ: {self._class_difference(theirs.classes)}; "
                "every site must list the same classes in the same order"
            )
        if ours.log2_scale is None or theirs.log2_scale is None:
            return ""
        if abs(ours.log2_scale - theirs.log2_scale) < _OCTAVES_APART:
            return ""
        here, there = (f"{2.0 ** min(each, 1023):.3g}" for each in (ours.log2_scale, theirs.log2_scale))
        return (
            f"the inputs' scales differ: their root mean square is about {here} here and {there} there; "
            'scale them alike, or set "data": {"check_scales": false} if it is meant'
        )

    @cached_property
    def _names(self) -> list[str]:
        # macOS and Linux spell an accent in a folder's name differently.
        return [unicodedata.normalize("NFC", str(name)) for name in self.classes or ()]

    def _class_difference(self, theirs: ClassList) -> str:
        names, facts = self._names, []
        if len(names) != theirs.length:
            facts.append(f"there are {len(names):,} here and {theirs.length:,} there")
        for label, name in theirs.examples:
            here = f'"{_short(names[label])}"' if label < len(names) else "missing"
            if here != f'"{name}"':
                facts.append(f'label {label} is {here} here and "{_short(name)}" there')
                break
        else:
            if 0 <= theirs.length < len(names):
                facts.append(f'label {theirs.length} is "{_short(names[theirs.length])}" here and missing there')
        return ", and ".join(facts) or f"both have {len(names):,}, but not under the same names"


def _short(name: str) -> str:
    return printable(name[:_LONGEST_NAME])
