"""All randomness comes from the file's seed and a purpose, never from what happened to be drawn before."""

import hashlib
import random
from typing import Any

import numpy as np
import torch


def derive(*purpose: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(purpose).encode()).digest()[:4])


def generator(*purpose: object) -> np.random.RandomState:
    # numpy promises the same stream in every version for this class only.
    return np.random.RandomState(derive(*purpose))


def seed_everything(*purpose: object, device: torch.device | None = None) -> None:
    seed = derive(*purpose)
    random.seed(seed)
    np.random.seed(seed)
    if device and device.type == "cpu":
        torch.default_generator.manual_seed(seed)  # Seeding every device is too slow for each round.
    else:
        torch.manual_seed(seed)


def random_state(device: torch.device) -> dict[str, Any]:
    name, keys, *position = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": [name, np.asarray(keys).tolist(), *position],
        "torch": torch.get_rng_state(),
        device.type: None if device.type == "cpu" else getattr(torch, device.type).get_rng_state(device),
    }


def restore_random_state(state: dict[str, Any], device: torch.device) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(state["torch"])
    if (on_device := state.get(device.type)) is not None:
        getattr(torch, device.type).set_rng_state(on_device, device)
