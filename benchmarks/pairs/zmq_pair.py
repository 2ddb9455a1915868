"""The baseline for an exchange: bytes both ways at once over TCP with CURVE, as fast as pyzmq moves them.

They are sent without a copy, in chunks that stay in the cache, and received into a buffer that is used again.

python zmq_pair.py MEGABYTES PIECE_BYTES ROUNDS PORT PORT
"""

import os
import sys
from functools import partial

import zmq
from pairing import Meter, run_pair

_KEYS = [zmq.curve_keypair() for _ in range(2)]


def transfer(megabytes: int, chunk: int, rounds: int, ports: list[int], side: int, meter: Meter) -> None:
    size = megabytes * 10**6
    ours, theirs = memoryview(bytes([1 + side]) * size), memoryview(bytearray(size))
    # Where there are cores for it, one thread encrypts while another decrypts.
    threads = 2 if len(os.sched_getaffinity(0)) >= 4 else 1
    with zmq.Context(threads) as context, context.socket(zmq.PUSH) as out, context.socket(zmq.PULL) as into:
        out.affinity, into.affinity = 1, threads
        out.sndhwm = into.rcvhwm = 0
        out.sndtimeo = out.linger = into.rcvtimeo = 60_000
        out.curve_server, out.curve_secretkey = True, _KEYS[side][1]
        into.curve_publickey, into.curve_secretkey = _KEYS[side]
        into.curve_serverkey = _KEYS[1 - side][0]
        out.bind(f"tcp://127.0.0.1:{ports[side]}")
        into.connect(f"tcp://127.0.0.1:{ports[1 - side]}")
        for _ in range(rounds):
            with meter.round():
                for at in range(0, size, chunk):
                    out.send(zmq.Frame(ours[at : at + chunk], copy=False))
                for at in range(0, size, chunk):
                    into.recv_into(theirs[at : at + chunk])
    assert theirs.obj.count(2 - side) == size


if __name__ == "__main__":
    megabytes, chunk, rounds, *ports = map(int, sys.argv[1:])
    run_pair(partial(transfer, megabytes, chunk, rounds, ports))
