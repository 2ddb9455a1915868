import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from difffl.node.link.protocol.frames import (
    TOPIC_BYTES,
    VERSION,
    Assembler,
    Chunk,
    Garbled,
    Header,
    chunks,
    decode,
    encode,
)
from difffl.node.link.protocol.layout import Layout
from difffl.node.link.protocol.messages import Hello, Snapshot, Status
from difffl.node.link.protocol.profile import DataProfile

TOPIC = bytes(TOPIC_BYTES)
PREFIX = TOPIC + bytes([VERSION])
LAYOUT = Layout(np.dtype("float32"), 6)
STATUS = Status(3, 3, True, 0.5, True, False, True)
PROFILE = DataProfile(("cat", "dog"), 0.5)
VALID = encode(TOPIC, Header(STATUS, Hello({"seed": "0"}, 10, 1.0, PROFILE.summary), Chunk(3, 10, 0.1, 0, 24)))

values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=3)
    | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=7) | st.dictionaries(st.text(max_size=6), inner, max_size=3),
    max_leaves=20,
)


def receive(frames):
    """Anything but a sound message or Garbled fails the test."""
    try:
        header = decode(frames)
        snapshot = Assembler(LAYOUT).add(header.chunk, frames[1]) if header.chunk else None
    except Garbled:
        return
    assert header.status.round >= 1
    assert not header.hello or header.hello.refusal({"seed": "1"}, PROFILE).isprintable()
    assert header.status.working is None or 0 <= header.status.working < np.inf
    if snapshot:
        assert snapshot.numbers.shape == (6,)
        assert np.isfinite([*snapshot.numbers, snapshot.step_size]).all()
        assert snapshot.samples >= 1


@settings(max_examples=500)
@given(st.sampled_from([b"", TOPIC, PREFIX]), st.binary(), st.lists(st.binary(), max_size=2))
def test_arbitrary_bytes(prefix, header, rest):
    receive([prefix + header, *rest])


@settings(max_examples=500)
@given(st.integers(TOPIC_BYTES, len(VALID) - 1), st.binary(max_size=3), st.binary(min_size=24, max_size=24))
def test_a_valid_message_with_bytes_changed(at, replacement, data):
    receive([VALID[:at] + replacement + VALID[at + 1 :], data])


@settings(max_examples=300)
@given(st.integers(0, 2), st.integers(0, 11), values)
def test_a_valid_message_with_a_field_of_any_type(part, field, value):
    fields = msgpack.unpackb(VALID[TOPIC_BYTES + 1 :])
    fields[part][field % len(fields[part])] = value
    receive([PREFIX + msgpack.packb(fields), bytes(24)])


@pytest.mark.parametrize(
    "packed", [b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b"\xc6\xff\xff\xff\xff"]
)
def test_deep_or_endless_headers_are_refused(packed):
    with pytest.raises(Garbled):
        decode([PREFIX + packed])


@given(st.integers(1, 30), st.integers(0, 3))
def test_pieces_of_any_size_and_alignment_make_the_snapshot(chunk_bytes, shift):
    sent, assembler = Snapshot(3, 10, 0.1, np.arange(6, dtype=np.float32)), Assembler(LAYOUT)
    *before, whole = [
        assembler.add(chunk, memoryview(bytes(shift) + data)[shift:]) for chunk, data in chunks(sent, chunk_bytes)
    ]
    assert not any(before)
    assert (whole.round, whole.samples, whole.step_size, whole.numbers.tolist()) == (3, 10, 0.1, [0, 1, 2, 3, 4, 5])
    assert whole.numbers.flags.aligned


@pytest.mark.parametrize("second", [Chunk(4, 10, 0.1, 12, 24), Chunk(3, 10, 0.1, 8, 24), Chunk(3, 10, 0.1, 0, 24)])
def test_pieces_of_two_rounds_or_out_of_order_never_mix(second):
    assembler = Assembler(LAYOUT)
    assembler.add(Chunk(3, 10, 0.1, 0, 24), bytes(12))
    with pytest.raises(Garbled):
        assembler.add(second, bytes(12))
