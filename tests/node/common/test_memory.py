"""Large vectors share their memory over time, and never at the same time."""

import weakref

import numpy as np
import pytest
import torch
import zmq
from support import tiny

from difffl.node.common import arrays as memory

COUNT = memory.LARGE_BYTES // 4
HOLDERS = {
    "a slice of a view": lambda vector: vector.view(np.uint8)[8:][:16],
    "a tensor": lambda vector: torch.from_numpy(vector)[5:10],
    "a memoryview": lambda vector: vector.data.cast("B")[:16],
    "a frame": lambda vector: zmq.Frame(vector.data.cast("B")[: 2**20], copy=False),
}


@pytest.fixture(autouse=True)
def nothing_spare():
    memory.release_spare()
    yield
    memory.release_spare()


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_memory_is_not_lent_again_while_any_part_of_it_is_held(hold):
    vector = memory.empty_array(COUNT, np.float32)
    address, _held = vector.ctypes.data, hold(vector)
    del vector
    assert memory.empty_array(COUNT, np.float32).ctypes.data != address


def test_memory_that_was_let_go_serves_again_until_it_is_released():
    block = weakref.ref(memory.empty_array(COUNT + 100, np.float32).base.obj)
    assert memory.empty_array(COUNT, np.float32).base.obj is block()
    memory.release_spare()
    assert block() is None


@pytest.mark.usefixtures("every_method")
def test_a_run_ends_with_the_same_bytes_when_every_vector_counts_as_large(site):
    (site / "eager.py").write_text(
        "from difffl.node.common import arrays as memory\nfrom tiny import wide\nmemory.LARGE_BYTES = 1000\n"
    )
    site.write(tiny(4, epochs=10, step_size=0.001))
    site.launch("--set", "model=eager.py:wide")
    site.launch("--set", "model=tiny.py:wide", out="fresh memory")
    assert site.models() == site.models("fresh memory")
