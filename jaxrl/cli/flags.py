"""Makes a flag for each setting.

Flags arrive as text, and are parsed like a config file's values.
"""

import dataclasses
import os
import shlex
import tomllib
import typing
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

import tyro

from jaxrl.agents import AGENTS
from jaxrl.cli.startup import find_local_code
from jaxrl.envs.registry import names_code
from jaxrl.errors import BadInput, unknown
from jaxrl.runs.config.layers import summary_line
from jaxrl.runs.config.naming import is_own_agent
from jaxrl.settings import Setting

Options = TypeVar("Options")
Pairs = Annotated[tyro.conf.UseAppendAction[list[str]], tyro.conf.arg(metavar="NAME=VALUE")]


@dataclasses.dataclass(kw_only=True)
class Stored:
    """The options of every command that opens a run."""

    folder: tyro.conf.Positional[str]
    """The run folder."""
    env: str | None = None
    """The environment's name. It must be given again if it is your own my_module:factory."""
    agent: str | None = None
    """The agent's name. It must be given again if it is your own my_module:Class."""

    def __post_init__(self) -> None:
        find_local_code(self.agent, self.env)


def parse(options: type[Options], program: str, arguments: Sequence[str]) -> Options:
    """Fills a dataclass from the arguments."""
    style = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
    return tyro.cli(options, prog=f"jaxrl {program}", args=arguments, config=style)


def split_agent(command: str, arguments: Sequence[str]) -> tuple[str, list[str]]:
    """Splits the agent's name from the remaining arguments. Only --help works without a name."""
    if arguments and not arguments[0].startswith("-"):
        find_local_code(agent=arguments[0])
        return arguments[0], list(arguments[1:])
    if not {"-h", "--help"} & set(arguments):
        raise BadInput(f"Name the agent first: jaxrl {command} {{{','.join(AGENTS)}}} --env ID")
    agents = "\n".join(f"  {name:<17}{text}" for name, text in agent_lines().items())
    print(
        f"usage: jaxrl {command} AGENT --env ID [options]\n\nagents:\n{agents}\n\n"
        f"`jaxrl {command} AGENT --help` lists every option and setting."
    )
    raise SystemExit(0)


def agent_lines() -> dict[str, str]:
    """Returns the possible values of AGENT, each with a one-line description."""
    ours = {name: summary_line(cls) for name, cls in AGENTS.items()}
    return ours | {"my_module:Class": "An agent of your own."}


def parse_with_settings(
    options: type[Options],
    groups: Mapping[str, Mapping[str, Setting]],
    program: str,
    arguments: Sequence[str],
) -> tuple[Options, dict[str, str]]:
    """Fills `options`, and returns the text of the settings whose flags were given."""
    fields: list[Any] = [("command", Annotated[options, tyro.conf.arg(name="")])]
    for title, settings in groups.items():
        flags = [(name, _flag(setting), None) for name, setting in settings.items()]
        group = dataclasses.make_dataclass("Group", flags, namespace={"__doc__": " "})
        fields.append((title.replace(" ", "_"), group))
    everything = dataclasses.make_dataclass("Flags", fields, namespace={"__doc__": options.__doc__})
    known = {name: setting for group in groups.values() for name, setting in group.items()}
    arguments = [word for argument in arguments for word in _spelled_out(argument, known)]
    _check_flags(arguments, [*known, *_field_names(options), "help"])
    parsed = dict(vars(parse(everything, program, arguments)))
    command = parsed.pop("command")
    given = {name: text for group in parsed.values() for name, text in vars(group).items()}
    return command, {name: text for name, text in given.items() if text is not None}


def resume_command(folder: str, agent: str | None, env: str | None, *more: str) -> str:
    """Returns the command that resumes a run. It names the user's own code again."""
    words = ["--agent", agent] if agent and is_own_agent(agent) else []
    words += ["--env", env] if env and names_code(env) else []
    # So that it is not read as a flag.
    path = os.path.join(".", folder) if folder.startswith("-") else folder
    return shlex.join(["jaxrl", "resume", path, *words, *more])


def named_values(pairs: Sequence[str], flag: str) -> dict[str, str]:
    """Parses NAME=VALUE pairs, so that ["a=1"] becomes {"a": "1"}."""
    values = {}
    for pair in pairs:
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not (name and equals and value):
            raise BadInput(f"{flag} takes NAME=VALUE, but got {pair!r}.")
        if (name := name.replace("-", "_")) in values:
            raise BadInput(f"{flag} names {name} twice. Give it once.")
        values[name] = value
    return values


def env_options(pairs: Sequence[str]) -> dict[str, Any]:
    return {name: literal(text) for name, text in named_values(pairs, "--env-option").items()}


def literal(text: str) -> Any:
    """Parses text as a TOML number, boolean or list. Any other text is returned unchanged."""
    word = text.lower() if text.lower() in ("true", "false") else text
    try:
        table = tomllib.loads(f"value = {word}")
    except tomllib.TOMLDecodeError:
        return text
    plain = len(table) == 1 and "#" not in text and isinstance(table["value"], int | float | list)
    return table["value"] if plain else text


def _flag(setting: Setting) -> Any:
    kind = setting.kind
    if type(None) in typing.get_args(kind):
        kind = typing.get_args(kind)[0]
    origin = typing.get_origin(kind)
    if origin is Literal:
        metavar = "{" + ",".join(typing.get_args(kind)) + "}"
    elif origin:
        metavar = "N,N" if typing.get_args(kind)[0] in (int, float) else "NAME,NAME"
    else:
        metavar = "[true|false]" if kind is bool else kind.__name__.upper()
    spec: Any = tyro.constructors.PrimitiveConstructorSpec(
        nargs="*" if kind is bool or origin is tuple else 1,
        metavar=metavar,
        instance_from_str=lambda words: ",".join(words) if words or kind is not bool else "true",
        is_instance=lambda _: True,
        str_from_instance=lambda text: [str(text)],
    )
    default = setting.default
    shown = ",".join(map(str, default)) if isinstance(default, tuple) else str(default).lower()
    hint = f"(default: {shown})" if shown else ""
    return Annotated[Any, spec, tyro.conf.arg(help=setting.doc, help_behavior_hint=hint)]


def _spelled_out(argument: str, known: Mapping[str, Setting]) -> list[str]:
    """Expands --no-x to --x false."""
    name = argument.removeprefix("--no-").replace("-", "_")
    if argument.startswith("--no-") and name in known and known[name].kind in (bool, bool | None):
        return [f"--{name.replace('_', '-')}", "false"]
    return [argument]


def _field_names(options: type) -> list[str]:
    names = []
    for field in dataclasses.fields(options):
        nested = isinstance(field.type, type) and dataclasses.is_dataclass(field.type)
        names += _field_names(field.type) if nested else [field.name]  # type: ignore[arg-type]
    return names


def _check_flags(arguments: Sequence[str], names: Sequence[str]) -> None:
    flags = [f"--{name.replace('_', '-')}" for name in names]
    for argument in arguments:
        flag = argument.partition("=")[0].replace("_", "-")
        if flag.startswith("--") and flag not in flags:
            raise unknown("flag", flag, flags)
