import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from safetensors.numpy import load_file
from support import tiny

from difffl.node.aggregation.snapshots import as_sent
from difffl.node.link.protocol.codecs import CODECS
from difffl.node.link.protocol.frames import Assembler, Chunk, Garbled, LostBase, chunks
from difffl.node.link.protocol.layout import Layout
from difffl.node.link.protocol.messages import Snapshot

LAYOUT = Layout(np.dtype("float32"), trainable=700, buffers=3, delta=70, codec=CODECS["int4"])
floats = arrays(np.float32, st.integers(1, 700), elements=st.floats(-(2.0**60), 2.0**60, width=32))


@pytest.mark.parametrize(("name", "worst"), [("bf16", 2**-8), ("int8", 1 / 254), ("int4", 1 / 14)])
@given(numbers=floats)
def test_the_error_is_at_most_half_a_step_of_the_block(name, worst, numbers):
    codec = CODECS[name]
    packed = codec.pack(numbers)
    assert len(packed) == codec.size(len(numbers))
    errors = np.abs(codec.unpack(packed, len(numbers)) - numbers)
    for start in range(0, len(numbers), 256):
        block = slice(start, start + 256)
        assert errors[block].max() <= 1.001 * worst * np.abs(numbers[block]).max() + 2e-38


def test_bf16_is_as_near_as_torchs():
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8])
    numbers = torch.cat([ties, torch.randn(1000, generator=torch.Generator().manual_seed(0))])
    ours = torch.from_numpy(CODECS["bf16"].pack(numbers.numpy())).view(torch.bfloat16)
    assert torch.equal((ours - numbers).abs(), (numbers.bfloat16() - numbers).abs())


def test_the_bytes_are_those_that_the_protocol_page_describes():
    numbers = np.zeros(256, np.float32)
    numbers[[0, 1, 128, 129]] = 14, -4.2, -14, 1.9
    assert CODECS["int4"].pack(numbers).tobytes() == struct.pack("<f", 2) + bytes([0x97, 0x1E, *[0] * 126])
    numbers[0] = 254
    steps = struct.pack("256b", 127, -2, *[0] * 126, -7, 1, *[0] * 126)
    assert CODECS["int8"].pack(numbers).tobytes() == struct.pack("<f", 2) + steps


def rounds(count, layout=LAYOUT):
    """The exact snapshots, each with all of δ, and those that are sent."""
    rng, sent = np.random.RandomState(0), None
    for round in range(1, count + 1):
        exact = Snapshot(round, 10, 0.1, rng.randn(700 + 3 + 700).astype(layout.dtype))
        yield exact, (sent := as_sent(exact, sent, layout, seed=0))


def deliver(assembler, snapshot, held, shift=0):
    *_, whole = (assembler.add(at, memoryview(bytes(shift) + data)[shift:]) for at, data in chunks(snapshot, 333, held))
    return whole


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("codec", ["bf16", "int8", "int4"])
def test_a_neighbour_holds_the_senders_copy_to_the_bit_whenever_it_joined(codec, dtype):
    layout = Layout(np.dtype(dtype), 700, 3, 70, CODECS[codec])
    history = list(rounds(6, layout))
    for joined in range(6):
        assembler, held = Assembler(layout), None
        for exact, sent in history[joined:]:
            assert {chunk.base for chunk, _ in chunks(sent, 333, held)} == {held}
            assert deliver(assembler, sent, held, shift=joined).numbers.tobytes() == sent.numbers.tobytes()
            assert sent.numbers[700:703].tolist() == exact.numbers[700:703].tolist()
            held = sent.round


def test_the_copy_catches_up_with_a_model_that_stands_still():
    (_, sent), (exact, _) = rounds(2)
    for round in range(2, 9):
        sent = as_sent(Snapshot(round, 10, 0.1, exact.numbers), sent, LAYOUT, seed=0)
    np.testing.assert_allclose(sent.numbers[:700], exact.numbers[:700], atol=1e-6)


def test_the_sample_of_delta_has_one_coordinate_from_each_stretch_and_in_time_all():
    def coordinates(round):
        numbers = np.concatenate([np.zeros(703), np.arange(700)]).astype(np.float32)
        return tuple(as_sent(Snapshot(round, 10, 0.1, numbers), None, LAYOUT, seed=0).numbers[703:])

    assert [each // 10 for each in coordinates(1)] == list(range(70))
    assert {each for round in range(1, 200) for each in coordinates(round)} == set(range(700))


def test_a_change_to_a_copy_that_we_lack_is_never_applied():
    (_, first), _, (_, third) = rounds(3)
    assembler = Assembler(LAYOUT)
    deliver(assembler, first, None)
    with pytest.raises(LostBase):
        deliver(assembler, third, held=2)


@given(st.binary(min_size=LAYOUT.change_size, max_size=LAYOUT.change_size))
def test_any_change_ends_as_sound_numbers_or_as_garbled(data):
    assembler = Assembler(LAYOUT)
    deliver(assembler, next(rounds(1))[1], None)
    try:
        snapshot = assembler.add(Chunk(2, 10, 0.1, 0, len(data), base=1), data)
    except Garbled:
        return
    assert np.isfinite(snapshot.numbers).all()


def test_codecs_learn_as_well_on_fewer_bytes_and_tcp_gives_the_bytes_of_a_launch(site):
    (site / "normed.py").write_text(
        "import tiny, torch\ndef model():\n    return torch.nn.Sequential(torch.nn.BatchNorm1d(8), tiny.wide())\n"
    )
    site.wire(tiny(3, epochs=2, rounds_per_epoch=20, step_size=0.01) | {"model": "normed.py:model"})
    sent, loss = {}, {}
    for codec in CODECS:
        site.launch("--set", f"link.codec={codec}", out=codec)
        first, second = site.metrics(1, codec)
        sent[codec], loss[codec] = (second["bytes_sent"] - first["bytes_sent"]) / 20, second["loss"]
        assert load_file(site / codec / "nodes/1/model.safetensors")["0.running_var"].min() > 0
    count, deltas = 24_019, 2 * 1024
    expected = {"none": 8 * count, "bf16": 2 * count + deltas, "int8": count + deltas, "int4": count / 2 + deltas}
    assert sent == pytest.approx(expected, rel=0.06)
    assert loss == pytest.approx(dict.fromkeys(CODECS, loss["none"]), rel=0.05)
    for node in [site.node(id, "--set", "link.codec=int4") for id in (1, 2, 3)]:
        node.wait()
    assert site.models() == site.models("int4")
