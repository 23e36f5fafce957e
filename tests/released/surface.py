"""Describes the public surface. Run with the release on PYTHONPATH, it prints surface.json.

A signature is a list written as in a `def`, such as ["env", "/", "steps=1", "*", "quiet=False"].
"""

import contextlib
import dataclasses
import inspect
import io
import json
import pkgutil
import re
import types
from unittest import mock

import flax.linen as nn

import jaxrl
from jaxrl.cli import main


def literal(value):
    """A default as text that holds no address, and no module that may move."""
    if inspect.isfunction(value):
        return "<function>"
    if inspect.isclass(value):
        return f"<{value.__name__}>"
    if value is dataclasses.MISSING or dataclasses.is_dataclass(value):
        return f"<{type(value).__name__}>"
    return repr(value)


def signature(function):
    parameters = inspect.signature(function).parameters
    if inspect.isclass(function) and issubclass(function, nn.Module):
        # flax appends these two, and they are given by keyword.
        parameters = {name: p for name, p in parameters.items() if name not in ("parent", "name")}
    words = []
    for name, p in parameters.items():
        if p.kind is p.POSITIONAL_ONLY and "/" in words:
            words.remove("/")
        if p.kind is p.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        words.append(stars + name + ("" if p.default is p.empty else f"={literal(p.default)}"))
        if p.kind is p.POSITIONAL_ONLY:
            words.append("/")
    return words


def describe(path):
    """The signature of "module:Name" or "module:Name.member", or a word for what else it is."""
    module, _, names = path.partition(":")
    name, _, member = names.partition(".")
    found = getattr(pkgutil.resolve_name(module), name)
    if member:
        if member in getattr(found, "__dataclass_fields__", ()):
            return "attribute"
        found = getattr(found, member)
        return signature(found) if inspect.isroutine(found) else "attribute"
    if inspect.ismodule(found):
        return "module"
    if isinstance(found, types.UnionType):
        return " | ".join(sorted(kind.__name__ for kind in found.__args__))
    if inspect.isclass(found) and issubclass(found, Exception):
        return f"exception({next(c for c in found.__mro__ if not _is_ours(c)).__name__})"
    return signature(found) if callable(found) else repr(found)


def output(*arguments):
    one_column = mock.patch.dict("os.environ", COLUMNS="100")  # wide help is set side by side
    with one_column, contextlib.redirect_stdout(io.StringIO()) as text:
        try:
            status = main(list(arguments))
        except SystemExit as exit:
            status = exit.code
    assert status == 0, f"jaxrl {' '.join(arguments)} ended with {status}"
    return re.sub(r"\x1b\[[\d;]*m", "", text.getvalue())


def flags(command):
    """From --help: each flag, or <N> for a positional argument, with its value and default."""
    entries, positional = [], False
    # The help has no boxes here, since a StringIO is not UTF-8.
    for line in output(*command.split(), "--help").splitlines():
        if re.match(r" \w", line):
            positional = "positional" in line
        elif re.match(r"  \S" if positional else r"  --\w", line):
            name, value = re.match(r"  (\S+) ?([A-Z][A-Z,=]*\b|[{\[]\S*|)", line).groups()
            entries.append([f"<{len(entries)}>" if positional else name, value, line])
        elif entries and line.startswith("   "):
            entries[-1][2] += line
    found = {}
    for name, value, text in entries:
        unwrapped = "".join(text.split())  # a line may break inside the default
        hint = re.search(r"\((default:.*|required|repeatable)\)$", unwrapped)
        value = "" if name.startswith("<") else value
        found[name] = f"{value} ({hint[1].lower() if hint else 'optional'})".strip()
    return found


def listing():
    """From `jaxrl list`: the agents, the environments, and each "agent preset"."""
    agents, envs, *_, presets = re.split(r"\n\n+", output("list").strip())
    agents = re.findall(r"^(\w+) ", agents.split("\n", 1)[1], re.MULTILINE)
    envs = [name for name in re.split(r"[,\s]+", envs)[1:] if ":" not in name]
    rows = re.findall(r"^([\w-]+) +(\w+(?:, \w+)*)  ", presets.split("\n", 1)[1], re.MULTILINE)
    presets = {f"{agent} {name}" for name, suited in rows for agent in suited.split(", ")}
    return agents, envs, sorted(presets)


def env_options(name):
    env = jaxrl.make_env(name)
    fields = [field.name for field in dataclasses.fields(env) if "doc" in field.metadata]
    return [f"{field}={literal(getattr(env, field))}" for field in fields]


def _is_ours(cls):
    return cls.__module__.partition(".")[0] == "jaxrl"


def _members(cls):
    names = {name for base in cls.__mro__ if _is_ours(base) for name in vars(base)}
    names -= {*getattr(cls, "__dataclass_fields__", ()), *getattr(cls, "_fields", ())}
    if issubclass(cls, nn.Module):
        names -= {*dir(nn.Module), "scope"}
    return sorted(name for name in names if name == "__call__" or not name.startswith("_"))


def _paths():
    modules = [found.name for found in pkgutil.walk_packages(jaxrl.__path__, "jaxrl.")]
    for module in ["jaxrl", *(name for name in modules if name != "jaxrl.__main__")]:
        for name in getattr(pkgutil.resolve_name(module), "__all__", ()):
            yield f"{module}:{name}"
            if inspect.isclass(found := pkgutil.resolve_name(f"{module}:{name}")):
                yield from (f"{module}:{name}.{member}" for member in _members(found))


def _surface():
    agents, envs, presets = listing()
    commands = [f"{command} {agent}" for command in ("train", "bench") for agent in agents]
    commands += ["resume", "eval", "plot", "export", "list"]
    return {
        "python": {path: describe(path) for path in _paths()},
        "commands": {command: flags(command) for command in commands},
        "environments": {name: env_options(name) for name in envs},
        "listed": {"agents": agents, "presets": presets},
    }


if __name__ == "__main__":
    sections = []
    for title, entries in _surface().items():
        lines = ",\n".join(f'  "{name}": {json.dumps(x)}' for name, x in entries.items())
        sections.append(f'"{title}": {{\n{lines}\n}}')
    print("{\n" + ",\n".join(sections) + "\n}")
