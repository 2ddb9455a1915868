"""Errors that explain themselves, and so are shown without a traceback."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches


class Failure(Exception):
    """The run cannot go on."""

    exit_status = 1


class Mistake(Failure):
    """A file, a command line, a call or the data is wrong. The message names the cause."""

    exit_status = 2


class Occupied(Mistake):
    """A folder holds another run, or other files. How to choose another depends on the command."""

    def __init__(self, cause: str, remedy: str = "Choose another folder with --out") -> None:
        super().__init__(f"{cause}. {remedy}")
        self.cause = cause


class Diverged(Failure):
    """The model is no longer finite."""


class Stranded(Failure):
    """No neighbour is left to train with."""


def explanation(error: BaseException) -> str:
    """A message for our own errors. For any other, a traceback from where it leaves difffl."""
    if isinstance(error, Failure):
        return str(error)
    start = error.__traceback__
    while start and start.tb_frame.f_globals.get("__name__", "").startswith(("difffl.", "importlib.", "click.")):
        start = start.tb_next
    return "".join(traceback.format_exception(type(error), error, start or error.__traceback__)).rstrip()


def suggestion(typed: str, valid: Iterable[str]) -> str:
    """The end of a message that offers the nearest valid spelling, or nothing where none is near."""
    spellings = {word.lower(): word for word in valid}
    near = get_close_matches(typed.lower().strip()[:100], spellings, n=1)
    return f'; did you mean "{spellings[near[0]]}"?' if near else ""


def printable(text: str) -> str:
    """For words that someone else chose, which must not be able to steer the terminal."""
    return "".join(each if each.isprintable() else "?" for each in text[:2000])


def listing(words: Iterable[object], most: int = 12) -> str:
    """Words for a message, cut short where there are many."""
    texts = [str(word) for word in words]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")
