"""Presses Ctrl-C in the round that STOP_IN names. A run's identity holds this file's digest, so it must not change."""

import os
import signal


def schedule(round, rounds):
    if os.environ.get("STOP_IN") == str(round):
        del os.environ["STOP_IN"]
        os.killpg(0, signal.SIGINT)
    return 1.0
