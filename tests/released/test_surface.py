"""Every call and command that worked in the release still does. surface.json is never edited.

A default may change: test_former_defaults.py checks that `--preset 0.2` restores it.
"""

import importlib
import json
import pkgutil
from pathlib import Path

import pytest

from jaxrl.settings import Settings
from tests.released import surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())
MODULES = sorted({path.partition(":")[0] for path in RELEASED["python"]})
RELEASED_SETTINGS = [
    path
    for path in RELEASED["python"]
    if "." not in path.partition(":")[2]
    and isinstance(found := pkgutil.resolve_name(path), type)
    and issubclass(found, Settings)
]


def parse(words):
    """The positional names in order, the names that are keywords too, and every default."""
    defaults = dict(word.partition("=")[::2] for word in words if word not in ("/", "*"))
    names = [word.partition("=")[0] for word in words]
    end = next((i for i, name in enumerate(names) if name.startswith("*")), len(names))
    start = names.index("/") + 1 if "/" in names else 0
    return [name for name in names[:end] if name != "/"], set(names[start:]) - {"*"}, defaults


def breaks(old, new):
    """The ways in which a call that suits the old signature may not suit the new."""
    if isinstance(old, str) and isinstance(new, str) and " | " in old:
        return [f"{kind} left the union" for kind in old.split(" | ") if kind not in new.split()]
    if isinstance(old, str) or isinstance(new, str):
        return [] if old == new else [f"was {old}, is {new}"]
    (order, keywords, defaults), (new_order, new_keywords, new_defaults) = parse(old), parse(new)
    has_rest = any(name[0] == "*" and name[1] != "*" for name in defaults)
    found = [f"{name} is no longer taken" for name in sorted(keywords - new_keywords)]
    if (new_order if has_rest else new_order[: len(order)]) != order:
        found.append(f"the order was {order}, and is {new_order}")
    for name, default in new_defaults.items():
        if defaults.get(name) and not default:
            found.append(f"{name} has lost its default")
        if name not in defaults and not default and not name.startswith("*"):
            found.append(f"{name} is new and has no default")
    return found


def choices(text):
    return set(text[1 : text.index("}")].split(","))


def flag_holds(old, new):
    if not new:
        return False
    old, new = (text.partition("(default:")[0] for text in (old, new))
    if old.startswith("{") and new.startswith("{"):
        return choices(old) <= choices(new) and old.partition("}")[2] == new.partition("}")[2]
    return old == new.replace("NAME,NAME", "N,N")  # a placeholder in the help


@pytest.mark.parametrize("module", MODULES)
def test_names_and_signatures_hold(module):
    released = {p: x for p, x in RELEASED["python"].items() if p.startswith(f"{module}:")}
    names = {path.partition(":")[2].partition(".")[0] for path in released}
    assert names <= set(importlib.import_module(module).__all__)
    broken = {path: breaks(old, surface.describe(path)) for path, old in released.items()}
    assert {path: ways for path, ways in broken.items() if ways} == {}


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_flags_hold(command):
    old, new = RELEASED["commands"][command], surface.flags(command)
    assert old or command == "list"
    changed = [name for name in old if not flag_holds(old[name], new.get(name, ""))]
    assert {name: (old[name], new.get(name)) for name in changed} == {}
    assert [name for name in new.keys() - old.keys() if "(required)" in new[name]] == []


def test_help_and_version_answer():
    assert all(command.split()[0] in surface.output("--help") for command in RELEASED["commands"])
    assert surface.output("--version").startswith("jaxrl ")


def test_agents_environments_and_presets_are_listed():
    agents, envs, presets = surface.listing()
    assert set(RELEASED["listed"]["agents"]) <= set(agents)
    assert set(RELEASED["listed"]["presets"]) <= set(presets)
    assert set(RELEASED["environments"]) <= set(envs)


def test_environments_keep_their_options():
    released = RELEASED["environments"].items()
    broken = {name: breaks(old, surface.env_options(name)) for name, old in released}
    assert {name: ways for name, ways in broken.items() if ways} == {}


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("a b=1 * c=2", True),
        ("a b=1 d=3 * e=4 c=2", True),
        ("a=0 b=1 c=2 **rest", True),
        ("a d=3 b=1 * c=2", False),
        ("b=1 a=0 * c=2", False),
        ("x b=1 * c=2", False),
        ("a / b=1 * c=2", False),
        ("a * b=1 c=2", False),
        ("a b=5 * c=2", True),
        ("a b * c=2", False),
        ("a b=1", False),
        ("a b=1 * c=2 d", False),
    ],
)
def test_only_harmless_additions_pass(new, compatible):
    assert (not breaks(["a", "b=1", "*", "c=2"], new.split())) == compatible


@pytest.mark.parametrize("path", RELEASED_SETTINGS)
def test_new_settings_are_keyword_only(path):
    """A subclass's own settings follow these, so even an appended one would shift them."""
    assert parse(surface.describe(path))[0] == parse(RELEASED["python"][path])[0]
