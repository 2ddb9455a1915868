"""Making keys, and entering their public halves in a topology file."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from difffl.node.common.files import read_json, replacing
from difffl.node.config.topology_file import parse_topology, topology_text
from difffl.node.link.zmq.keys import Key, key_file


@dataclass(frozen=True)
class MadeKey:
    """A public key that was entered in the file."""

    id: str
    public: str
    replaces: str | None


def make_keys(file: Path, typed_id: str | None, folder: Path) -> list[MadeKey]:
    """A private key that is already in `folder` is used, not replaced. The rest of the file keeps its meaning."""
    document = read_json(file)
    topology = parse_topology(document, file)
    sections = {"nodes": topology.nodes, "watchers": topology.watchers}
    only = None if typed_id is None else topology.find(typed_id, among=[*topology.nodes, *topology.watchers])
    made = []
    for section, members in sections.items():
        for at, member in enumerate(members):
            if member.id == only or (only is None and member.public_key is None):
                public = key_at(key_file(folder, member.id)).public
                entry = document[section][at]
                document[section][at] = (entry if isinstance(entry, dict) else {"id": entry}) | {"public_key": public}
                made.append(MadeKey(member.id, public, None if member.public_key == public else member.public_key))
    if made:
        parse_topology(document, file)
        with replacing(file.resolve()) as draft:
            draft.write_bytes(topology_text(document).encode())
            shutil.copymode(file, draft)
    return made


def key_at(file: Path) -> Key:
    if file.exists():
        return Key.read(file)
    key = Key.new()
    key.write(file)
    return key
