"""Large vectors share their memory over time, and never at the same time."""

import tracemalloc

import numpy as np
import pytest
import torch
import zmq
from support import tiny, wait_for

from difffl.node.common import arrays

COUNT = arrays.LARGE_BYTES // 4
HOLDERS = {
    "a slice of a view": lambda vector: vector.view(np.uint8)[8:][:16],
    "a tensor": lambda vector: torch.from_numpy(vector)[5:10],
    "a memoryview": lambda vector: vector.data.cast("B")[:16],
    "a frame": lambda vector: zmq.Frame(vector.data.cast("B")[: 2**20], copy=False),
}


@pytest.fixture(autouse=True)
def nothing_spare():
    arrays.release_spare()
    yield
    arrays.release_spare()


def is_lent_again(mark):
    return bool(arrays.empty_array(COUNT, np.float32)[0] == mark)


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_memory_is_lent_again_only_once_no_part_of_it_is_held(hold):
    vector = arrays.empty_array(COUNT, np.float32)
    vector[0], address, held = 7, vector.ctypes.data, hold(vector)
    del vector
    others = [arrays.empty_array(COUNT, np.float32) for _ in range(2)]
    assert not [each for each in others if each.ctypes.data == address]
    del held
    wait_for(lambda: is_lent_again(7), "the memory to serve again", seconds=10)


def test_spare_memory_is_let_go_when_it_is_released():
    tracemalloc.start()
    try:
        arrays.empty_array(COUNT, np.float32)
        kept = tracemalloc.get_traced_memory()[0]
        arrays.release_spare()
        assert kept - tracemalloc.get_traced_memory()[0] >= arrays.LARGE_BYTES
    finally:
        tracemalloc.stop()


EAGER = """
import tiny
from difffl.node.common import arrays
from tiny import wide

arrays.LARGE_BYTES = 1000

def schedule(round, rounds):
    if any(arrays._spare.values()):
        (tiny.HERE / "reused").touch()
    return 1.0
"""


@pytest.mark.usefixtures("every_method")
def test_a_run_ends_with_the_same_bytes_when_every_vector_counts_as_large(site):
    (site / "eager.py").write_text(EAGER)
    site.write(tiny(4, epochs=10, step_size=0.001))
    site.launch("--set", "model=eager.py:wide", "--set", "training.schedule=eager.py:schedule")
    assert (site / "reused").exists()
    site.launch("--set", "model=tiny.py:wide", out="fresh memory")
    assert site.models() == site.models("fresh memory")
