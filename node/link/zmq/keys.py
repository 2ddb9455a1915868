"""Private keys on disk."""

import json
import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path

import zmq

from difffl.node.common.files import read_json, writing
from difffl.node.config.topology import Member, Topology
from difffl.node.config.values import curve_key
from difffl.node.errors import Mistake

FORMAT = 1
KEY_FOLDER = Path("keys")


@dataclass(frozen=True)
class Key:
    """A CURVE key pair."""

    private: str = field(repr=False)

    @property
    def public(self) -> str:
        return zmq.curve_public(self.private.encode()).decode()

    @classmethod
    def new(cls) -> "Key":
        return cls(zmq.curve_keypair()[1].decode())

    @classmethod
    def read(cls, file: Path) -> "Key":
        try:
            contents = read_json(file)
            if contents["format"] == FORMAT:
                return cls(curve_key(contents["private_key"]))
        except (Mistake, KeyError, TypeError, ValueError):
            # The cause is left out, since it may quote the key.
            problem = "not a key file that `difffl keys` wrote" if os.access(file, os.R_OK) else "cannot be read"
            raise Mistake(f"{file}: {problem}") from None
        raise Mistake(f"{file}: a key of a later format than {FORMAT}; upgrade difffl")

    def write(self, file: Path) -> None:
        """For the owner's eyes only, and never over another file."""
        with writing(file):
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                with os.fdopen(descriptor, "w") as opened:
                    print(json.dumps({"format": FORMAT, "private_key": self.private}), file=opened, flush=True)
                    os.fsync(descriptor)
            except OSError:
                file.unlink()
                raise


def key_file(folder: Path, id: str) -> Path:
    return folder / f"{id}.key"


def keys_command(topology: Topology, *options: str) -> str:
    return f"`{shlex.join(['difffl', 'keys', str(topology.file), *options])}`"


def own_key(topology: Topology, member: Member, file: Path | None) -> Key:
    """The private key of a node or a watcher, checked against the public half that the others know."""
    file = file or key_file(KEY_FOLDER, member.id)
    make_one = keys_command(topology, "--id", member.id)
    if not file.exists():
        raise Mistake(f"no key at {file}; name yours with --key, or make one with {make_one}")
    key = Key.read(file)
    if member.public_key is None:
        raise Mistake(f"{topology.file}: {member.id} has no public_key; that of {file} is {key.public}")
    if key.public != member.public_key:
        raise Mistake(f"{file} is not the key of {member.id}: its public half, {key.public}, is not in {topology.file}")
    return key
