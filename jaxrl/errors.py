"""The exception for bad input, and helpers that give its messages a common wording."""

import difflib
import re
import sys
from collections.abc import Iterable


class BadInput(ValueError):
    """An error in the user's input. The message names the cause and the fix."""


def unknown(kind: str, name: str, known: Iterable[str]) -> BadInput:
    """Returns the error for a name that is not among `known`, suggesting the nearest."""
    by_lowercase = {option.lower(): option for option in known}
    nearest = [option for option in by_lowercase if _initials(option) == name.lstrip("-")]
    nearest += difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.55)
    if nearest:
        advice = f"Did you mean {by_lowercase[nearest[0]]!r}?"
    elif by_lowercase:
        advice = f"Choose from: {', '.join(by_lowercase.values())}."
    else:
        advice = "There are none to choose from."
    return BadInput(f"Unknown {kind} {name!r}. {advice}")


def _initials(name: str) -> str:
    return "".join(word[0] for word in re.findall("[^-_]+", name))


def check_divides(total: int, what: str, parts: int, into: str) -> None:
    """Raises `BadInput` unless `total` is a multiple of `parts`."""
    if total % parts:
        raise BadInput(
            f"{total} {what} do not divide into {parts} {into}. Make one a multiple of the other."
        )


def warn(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
