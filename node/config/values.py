"""The kinds of value in a topology file, and how each is checked."""

import ipaddress
import json
import re
import struct
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from difffl.node.errors import listing, suggestion

MAX_ID_BYTES = 100

_NOT_IN_FOLDER_NAMES = re.compile(r'[<>:"/\\|?*]')
_RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\..*)?", re.IGNORECASE)
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[\w-]{1,63}(?:\.[\w-]{1,63})*\.?)):(?P<port>[0-9]{1,5})")
_CODE = re.compile(r"(?P<place>.+\.py|\w+(?:\.\w+)*):(?P<name>[^\W\d]\w*(?:\.\w+)*)")


class WrongKey(ValueError):
    """A mistake at `key`, below the value being checked."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


class UnknownKey(WrongKey):
    """A key that its section does not have."""

    def __init__(self, key: str, valid: list[str]) -> None:
        super().__init__(key, "unknown key")
        self.valid = valid


class Section(BaseModel):
    """A JSON object with known keys."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise UnknownKey(key, list(cls.model_fields))
        return given


def shown(value: object) -> str:
    """A value as the file spells it."""
    text = json.dumps(value, ensure_ascii=False, default=str).encode(errors="backslashreplace").decode()
    return text if len(text) <= 60 else f"{text[:57]}..."


def choose(value: object, choices: tuple[str, ...], otherwise: str = "") -> str:
    if isinstance(value, str) and value.strip().lower() in choices:
        return value.strip().lower()
    hint = suggestion(str(value), choices) or otherwise
    raise ValueError(f"{shown(value)} is not one of {listing(choices)}{hint}")


def one_of(*choices: str) -> BeforeValidator:
    return BeforeValidator(lambda value: choose(value, choices))


class CodeName(NamedTuple):
    """Where the user's own code is: `task.py:name` or `package.module:name`."""

    place: str
    name: str

    @property
    def is_file(self) -> bool:
        return self.place.endswith(".py")


def torchvision_name(text: str) -> str | None:
    """The NAME of `torchvision:NAME`."""
    prefix, _, name = text.partition(":")
    return name if prefix.lower() == "torchvision" and name else None


def is_path(text: str) -> bool:
    return not code_name(text) and bool(re.search(r"[/\\]|\{id\}|\.npz$", text, re.IGNORECASE))


def code_name(text: str) -> CodeName | None:
    match = None if torchvision_name(text) else _CODE.fullmatch(text)
    return CodeName(match["place"].replace("\\", "/"), match["name"]) if match else None


def code_or_one_of(*choices: str, also: tuple[Callable[[str], object], ...] = (), like: str = "") -> BeforeValidator:
    """`also` recognises further forms of text, of which `like` gives examples."""

    def check(value: object) -> str:
        if isinstance(value, str) and any(recognises(value.strip()) for recognises in (code_name, *also)):
            return value
        return choose(value, choices, f'; other forms are {like}"task.py:name" and "package.module:name"')

    return BeforeValidator(check)


def node_id(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise ValueError(f"an id is a whole number or a name, not {shown(value)}")
    # macOS and Linux spell "ü" in different ways.
    name = unicodedata.normalize("NFC", str(value))
    if problem := _why_no_folder(name):
        raise ValueError(f"the id {shown(name)} cannot name a folder on every system: {problem}")
    return name


def _why_no_folder(name: str) -> str | None:
    if not name:
        return "it is empty"
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        return "it holds a control character"
    if found := _NOT_IN_FOLDER_NAMES.search(name):
        return f"it holds {found[0]}"
    if name != name.strip():
        return "it starts or ends with a space"
    if name.endswith("."):
        return "it ends with a dot"
    if _RESERVED_ON_WINDOWS.fullmatch(name):
        return "Windows reserves that name"
    if len(name.encode()) > MAX_ID_BYTES:
        return f"it is longer than {MAX_ID_BYTES} bytes"
    return None


class Address(NamedTuple):
    """A host and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _ADDRESS.fullmatch(text.strip())
        if not match or not 0 < int(match["port"]) < 2**16:
            raise ValueError(f"{shown(text)} is not HOST:PORT, such as pi-3.local:7000 or [2001:db8::3]:7000")
        if match["ipv6"]:
            ipaddress.IPv6Address(match["ipv6"])
        return cls(match["ipv6"] or match["name"], int(match["port"]))


def curve_key(text: str) -> str:
    from zmq.utils import z85

    with suppress(KeyError, ValueError, struct.error):
        if len(z85.decode(text.encode())) == 32:
            return text
    raise ValueError("not a key as `difffl keys` prints it, which has 40 characters")


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {shown(value)}")
    return value


Whole = Annotated[int, BeforeValidator(_no_boolean)]
Number = Annotated[float, BeforeValidator(_no_boolean)]
Count = Annotated[Whole, Field(ge=1, le=10**9)]
StepSize = Annotated[Number, Field(ge=0, le=1e30)]
Seconds = Annotated[Number, Field(ge=0.1, le=10**8)]
NodeId = Annotated[str, BeforeValidator(node_id)]
HostAndPort = Annotated[str, AfterValidator(lambda text: str(Address.parse(text)))]
PublicKey = Annotated[str, AfterValidator(curve_key)]
