"""A constant `training.schedule` that notes when its node begins each round."""

import json
import time
from pathlib import Path

_begun: set[int] = set()


def schedule(round: int, rounds: int) -> float:
    if round not in _begun:
        _begun.add(round)
        with Path("rounds.jsonl").open("a") as file:
            file.write(json.dumps({"round": round, "at": time.monotonic()}) + "\n")
    return 1.0
