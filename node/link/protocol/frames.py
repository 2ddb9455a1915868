"""Messages as ZeroMQ frames, and back. Whatever a neighbour sends ends as a message or as `Garbled`."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, NamedTuple

import msgpack
import numpy as np
from pydantic import Field, TypeAdapter

from difffl.node.common.arrays import empty_array
from difffl.node.link.protocol.layout import Layout
from difffl.node.link.protocol.messages import Amount, Bytes, Hello, Round, Snapshot, Status, is_sound

VERSION = 2
NAME_BYTES = 8
TOPIC_BYTES = 16
MAX_FRAME_BYTES = 16 * 2**20
_MAX_HANDSHAKE_ENTRIES = 200_000

Frame = bytes | memoryview
LayoutFor = Callable[[str], Layout]
"""From a snapshot's roles to its layout, which grows as parameters are unfrozen."""


class Garbled(Exception):
    """The neighbour broke the protocol. The text completes "it sent ..."."""


class LostBase(Garbled):
    """Only a new connection helps, since it starts with a whole snapshot."""


class Chunk(NamedTuple):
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
    """A message's first frame."""

    status: Status
    hello: Hello | None = None
    chunk: Chunk | None = None


_HEADER = TypeAdapter(Header)


def name_of(node: str) -> bytes:
    """Of one width, since topics match by prefix."""
    return hashlib.sha256(node.encode()).digest()[:NAME_BYTES]


def new_topic(node: str) -> bytes:
    """Unique to one connection, so nothing piles up on an earlier one that died unnoticed."""
    return name_of(node) + os.urandom(TOPIC_BYTES - NAME_BYTES)


def encode(topic: bytes, header: Header) -> bytes:
    return topic + bytes([VERSION]) + bytes(msgpack.packb(header))


def chunks(snapshot: Snapshot, chunk_bytes: int, held: int | None = None) -> Iterator[tuple[Chunk, memoryview]]:
    """`held` is the round of the last snapshot that went over this connection."""
    change = snapshot.change if held == snapshot.round - 1 else None
    data, base = (snapshot.numbers.data.cast("B"), None) if change is None else (change.data, held)
    for offset in range(0, len(data), chunk_bytes):
        chunk = Chunk(snapshot.round, snapshot.samples, snapshot.step_size, offset, len(data), base, snapshot.roles)
        yield chunk, data[offset : offset + chunk_bytes]


def decode(frames: Sequence[Frame]) -> Header:
    version, packed = frames[0][TOPIC_BYTES : TOPIC_BYTES + 1], frames[0][TOPIC_BYTES + 1 :]
    if len(version) == 1 and version[0] != VERSION:
        raise Garbled(f"protocol version {version[0]}, not {VERSION}")
    try:
        fields = msgpack.unpackb(
            packed, use_list=False, max_array_len=16, max_map_len=_MAX_HANDSHAKE_ENTRIES, max_ext_len=0
        )
        header = _HEADER.validate_python(fields, strict=True)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise Garbled("a malformed header") from None
    if len(frames) != (2 if header.chunk else 1):
        raise Garbled(f"a message of {len(frames)} frames")
    return header


class Assembler:
    """Joins the chunks that arrive on one connection, and applies a change to the snapshot before it."""

    def __init__(self, layout: Layout, layout_for: LayoutFor | None = None) -> None:
        self._layout, self._layout_for = layout, layout_for
        self._roles: str | None = None
        self._unfinished: tuple[Chunk, Bytes] | None = None
        """The chunk that must come next, and the bytes so far."""
        self._held: Snapshot | None = None

    def add(self, chunk: Chunk, data: Frame) -> Snapshot | None:
        """The snapshot, once this chunk completes it."""
        if self._layout_for and chunk.roles != self._roles:
            self._layout, self._roles, self._held = self._layout_for(chunk.roles), chunk.roles, None
        layout, held = self._layout, self._held
        if chunk.base and not (held and held.round == chunk.base):
            self._unfinished = None
            raise LostBase(f"a change to its snapshot of round {chunk.base}, which we do not hold")
        if (whole := self._joined(chunk, data, layout.change_size if chunk.base else layout.size)) is None:
            return None
        if chunk.base and held:
            numbers = layout.changed(held.numbers, whole)
        else:
            numbers = np.require(whole.view(layout.dtype), requirements=["ALIGNED", "WRITEABLE"])
        if not is_sound(numbers):
            raise Garbled("numbers that are not finite")
        snapshot = Snapshot(chunk.round, chunk.samples, chunk.step_size, numbers, roles=chunk.roles)
        self._held = snapshot if layout.codec else None
        return snapshot

    def require_whole(self) -> None:
        """A snapshot's chunks are sent in one go, so any other message means that the rest will never come."""
        unfinished, self._unfinished = self._unfinished, None
        if unfinished:
            raise Garbled("a snapshot that was cut short")

    def _joined(self, chunk: Chunk, data: Frame, size: int) -> Bytes | None:
        end, unfinished, self._unfinished = chunk.offset + len(data), self._unfinished, None
        if chunk.size != size or end > size:
            raise Garbled(f"{max(end, chunk.size):,} bytes where the model has {size:,}")
        if chunk.offset and not (unfinished and chunk == unfinished[0]):
            raise Garbled("chunks out of order")
        if unfinished and not chunk.offset:
            raise Garbled("a snapshot that was cut short")
        if len(data) == size:
            return np.frombuffer(data, np.uint8)
        joined = unfinished[1] if unfinished else empty_array(size, np.uint8)
        joined.data[chunk.offset : end] = data
        if end == size:
            return joined
        self._unfinished = chunk._replace(offset=end), joined
        return None
