"""Work done once, before the nodes are forked: it finds mistakes early, and they all share its imports and data."""

import os
from contextlib import suppress

import torch
from torch import nn

from difffl.node.aggregation.building import build_method
from difffl.node.common.seeds import seed_everything
from difffl.node.config.code import forgetting_own_modules, load_code, named_code
from difffl.node.config.topology import Topology
from difffl.node.config.values import torchvision_name
from difffl.node.data.sources import Source
from difffl.node.errors import Mistake
from difffl.node.learning.optimizers import build_optimizer
from difffl.node.runtime.process import release_free_memory
from difffl.node.storage.inputs import contents_of, named_data


def preload(topology: Topology) -> Source:
    torch.set_num_threads(1)  # A forked process hangs in OpenMP if its parent has used several threads.
    # Each node imports the user's modules for itself, so that no open file is shared between them.
    with forgetting_own_modules(topology):
        for key in named_code(topology):
            seed_everything("code", topology.seed)
            load_code(topology, key)
        build_method(topology, topology.running[0])
    if torchvision_name(topology.model):
        import torchvision  # noqa: F401
    try:
        build_optimizer(topology.training, [nn.Parameter(torch.zeros(1, 1))])
    except Mistake as mistake:
        raise Mistake(f"{topology.file}: {mistake}") from None
    source = Source(topology)
    source.preload()
    for place in named_data(topology, topology.running[0]).values() if topology.data.is_partitioned else ():
        contents_of(place)
    release_free_memory()
    _allow_many_files()
    return source


def _allow_many_files() -> None:
    """The launcher holds three descriptors a node, and a node five a neighbour."""
    if os.name == "posix":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2**16 if hard < 0 else min(hard, 2**16)), hard))
