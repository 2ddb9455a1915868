"""Messages as ZeroMQ frames, and back. Whatever a neighbour sends ends as a message or as `Garbled`."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, NamedTuple

import msgpack
import numpy as np
from pydantic import Field, TypeAdapter

from difffl.node import memory
from difffl.node.link.layout import Layout
from difffl.node.link.messages import Amount, Bytes, Hello, Round, Snapshot, Status, is_sound

VERSION = 2
NAME_BYTES = 8
TOPIC_BYTES = 16
MAX_FRAME_BYTES = 16 * 2**20
_MAX_TERMS = 200_000

Frame = bytes | memoryview
LayoutFor = Callable[[str], Layout]
"""From a snapshot's roles to its layout, which grows as parameters are unfrozen."""


class Garbled(Exception):
    """The neighbour broke the protocol. The text completes "it sent ..."."""


class LostBase(Garbled):
    """Only a new connection helps, since it starts with a whole snapshot."""


class Piece(NamedTuple):
    """Says which bytes of which snapshot the next frame holds."""

    round: Round
    samples: Annotated[int, Field(ge=1, le=2**53)]
    step_size: Amount
    offset: Annotated[int, Field(ge=0)]
    size: Annotated[int, Field(ge=0)]
    base: Round | None = None
    """The round of the snapshot that these bytes change. None where they are a whole one."""
    roles: str = ""


class Header(NamedTuple):
    status: Status
    hello: Hello | None = None
    piece: Piece | None = None


_HEADER = TypeAdapter(Header)


def name_of(node: str) -> bytes:
    """Of one width, since topics match by prefix."""
    return hashlib.sha256(node.encode()).digest()[:NAME_BYTES]


def new_topic(node: str) -> bytes:
    """Unique to one connection, so nothing piles up on an earlier one that died unnoticed."""
    return name_of(node) + os.urandom(TOPIC_BYTES - NAME_BYTES)


def encode(topic: bytes, header: Header) -> bytes:
    return topic + bytes([VERSION]) + bytes(msgpack.packb(header))


def pieces(snapshot: Snapshot, piece_bytes: int, held: int | None = None) -> Iterator[tuple[Piece, memoryview]]:
    """`held` is the round of the last snapshot that went over this connection."""
    change = snapshot.change if held == snapshot.round - 1 else None
    data, base = (snapshot.numbers.data.cast("B"), None) if change is None else (change.data, held)
    for offset in range(0, len(data), piece_bytes):
        piece = Piece(snapshot.round, snapshot.samples, snapshot.step_size, offset, len(data), base, snapshot.roles)
        yield piece, data[offset : offset + piece_bytes]


def decode(frames: Sequence[Frame]) -> Header:
    version, packed = frames[0][TOPIC_BYTES : TOPIC_BYTES + 1], frames[0][TOPIC_BYTES + 1 :]
    if len(version) == 1 and version[0] != VERSION:
        raise Garbled(f"protocol version {version[0]}, not {VERSION}")
    try:
        fields = msgpack.unpackb(packed, use_list=False, max_array_len=16, max_map_len=_MAX_TERMS, max_ext_len=0)
        header = _HEADER.validate_python(fields, strict=True)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise Garbled("a malformed header") from None
    if len(frames) != (2 if header.piece else 1):
        raise Garbled(f"a message of {len(frames)} frames")
    return header


class Assembler:
    """Joins the pieces that arrive on one connection, and applies a change to the snapshot before it."""

    def __init__(self, layout: Layout, layout_for: LayoutFor | None = None) -> None:
        self._layout, self._layout_for = layout, layout_for
        self._roles: str | None = None
        self._unfinished: tuple[Piece, Bytes] | None = None
        """The piece that must come next, and the bytes so far."""
        self._held: Snapshot | None = None

    def add(self, piece: Piece, data: Frame) -> Snapshot | None:
        """The snapshot, once this piece completes it."""
        if self._layout_for and piece.roles != self._roles:
            self._layout, self._roles, self._held = self._layout_for(piece.roles), piece.roles, None
        layout, held = self._layout, self._held
        if piece.base and not (held and held.round == piece.base):
            self._unfinished = None
            raise LostBase(f"a change to its snapshot of round {piece.base}, which we do not hold")
        if (whole := self._joined(piece, data, layout.change_size if piece.base else layout.size)) is None:
            return None
        if piece.base and held:
            numbers = layout.changed(held.numbers, whole)
        else:
            numbers = np.require(whole.view(layout.dtype), requirements=["ALIGNED", "WRITEABLE"])
        if not is_sound(numbers):
            raise Garbled("numbers that are not finite")
        snapshot = Snapshot(piece.round, piece.samples, piece.step_size, numbers, roles=piece.roles)
        self._held = snapshot if layout.codec else None
        return snapshot

    def require_whole(self) -> None:
        """A snapshot's pieces are sent in one go, so any other message means that the rest will never come."""
        unfinished, self._unfinished = self._unfinished, None
        if unfinished:
            raise Garbled("a snapshot that was cut short")

    def _joined(self, piece: Piece, data: Frame, size: int) -> Bytes | None:
        end, unfinished, self._unfinished = piece.offset + len(data), self._unfinished, None
        if piece.size != size or end > size:
            raise Garbled(f"{max(end, piece.size):,} bytes where the model has {size:,}")
        if piece.offset and not (unfinished and piece == unfinished[0]):
            raise Garbled("pieces out of order")
        if unfinished and not piece.offset:
            raise Garbled("a snapshot that was cut short")
        if len(data) == size:
            return np.frombuffer(data, np.uint8)
        joined = unfinished[1] if unfinished else memory.vector(size, np.uint8)
        joined.data[piece.offset : end] = data
        if end == size:
            return joined
        self._unfinished = piece._replace(offset=end), joined
        return None
