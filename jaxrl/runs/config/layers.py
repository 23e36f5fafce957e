"""A run's configuration: one flat table of settings, merged from several sources, and its TOML."""

import dataclasses
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from jaxrl import presets
from jaxrl.agents import AGENTS, WRAPPERS
from jaxrl.envs.registry import aliases, make_env
from jaxrl.envs.wrapping import Wrapping
from jaxrl.errors import BadInput
from jaxrl.runs.config import FORMAT, format_2, format_2_envs, naming
from jaxrl.runs.config.env_defaults import env_defaults, former_defaults
from jaxrl.runs.config.naming import AgentSource, is_own_agent
from jaxrl.runs.config.run_settings import RARE, RunSettings, flat_names
from jaxrl.runs.config.sweeps import check_sweep, count_combinations
from jaxrl.settings import Setting, parse_values, settings_of
from jaxrl.types import Agent, Env

MAX_CONFIG_BYTES = 1_000_000
_RUN = settings_of(RunSettings)
_TABLES = ("env_options", "sweep")
# The keys of a config file, and the options of `run` and `jaxrl train`, that are not settings.
_RESERVED = {
    *("format", "agent", "env", *_TABLES, "out", "preset", "config", "callback", "quiet"),
    *("help", "env_option", "distributed", "coordinator", "num_processes", "process_id"),
    "env_defaults",
}


class Run(NamedTuple):
    """One seed with one combination of the swept values."""

    number: int
    seed: int
    overrides: dict[str, Any]
    agent: Agent
    env: Env


@dataclasses.dataclass(frozen=True)
class Config:
    """Everything that determines a run. In the methods, `overrides` are one run's swept values."""

    agent: str
    env: str
    values: dict[str, Any]  # every setting, by its flat name
    env_options: dict[str, Any]
    sweep: dict[str, list[Any]]
    prototype: Agent  # the agent without wrappers, to which `values` are applied
    env_source: Any  # what `make_env` is given
    given: frozenset[str]  # the settings chosen by the user, not by a default or a tuned preset
    flagged: frozenset[str]  # the settings in `given` that come from flags
    env_defaults: dict[str, Any]  # the recorded defaults of the environment's other options

    @property
    def run_count(self) -> int:
        return self.run.seeds * count_combinations(self.sweep, self.run.zip_sweep)

    @property
    def run(self) -> RunSettings:
        names = flat_names(type(self.prototype))
        return RunSettings(**{name: self.values[flat] for name, flat in names.items()})

    def updated(self, **values: Any) -> "Config":
        names, parsed = flat_names(type(self.prototype)), parse_values(_RUN, values)
        return self.with_values({names[name]: value for name, value in parsed.items()})

    def with_values(self, parsed: Mapping[str, Any]) -> "Config":
        return dataclasses.replace(self, values={**self.values, **parsed})

    def with_env_defaults(self, made: Env) -> "Config":
        """Records the environment's defaults, so that a library update cannot change the run."""
        chosen = _decided(self.env_options, self.sweep)
        return dataclasses.replace(self, env_defaults=env_defaults(self.env_source, made, chosen))

    def program_settings(self) -> dict[str, Any]:
        """Returns the values that belong to the agent, the environment or their wrappers."""
        of_the_run = flat_names(type(self.prototype)).values()
        return {k: v for k, v in self.values.items() if k not in of_the_run}

    def make_agent(self, overrides: Mapping[str, Any]) -> Agent:
        values = {**self.values, **overrides}
        agent = self.prototype.replace(**_pick(values, type(self.prototype)))
        for switch, wrapper in WRAPPERS.items():
            if values[switch]:
                agent = wrapper(agent, **_pick(values, wrapper, f"{switch}_"))
        return agent

    def env_arguments(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        swept = {k.removeprefix("env."): v for k, v in overrides.items() if k.startswith("env.")}
        values, names = {**self.values, **overrides}, flat_names(type(self.prototype), Wrapping)
        wrapping = {name: values[flat] for name, flat in names.items()}
        changed = {k: v for k, v in wrapping.items() if v != getattr(Wrapping, k)}
        return changed | self.env_options | swept

    def make_env(self, overrides: Mapping[str, Any]) -> Env:
        return make_env(self.env_source, **self.env_arguments(overrides))

    def to_toml(self) -> str:
        secret = naming.own_text_defaults(type(self.prototype), self.values)
        names = flat_names(type(self.prototype))
        # Where the agent has a setting of that name too, the prefixed key shows which is whose.
        unset = [name for name in RARE if names[name] == name and not self.values[name]]
        left_out = {*_unused(self.values, self.sweep), *secret, *unset}
        values = {name: value for name, value in self.values.items() if name not in left_out}
        tables = {"env_options": self.env_options, "env_defaults": self.env_defaults}
        tables["sweep"] = self.sweep  # written last, so that a truncated file can be recognised
        table = {"format": FORMAT, "agent": self.agent, "env": self.env, **values, **tables}
        try:
            return tomli_w.dumps(_spell_none(table))
        except TypeError as error:
            raise BadInput(f"An option cannot be saved ({error}). Pass a finished Env.") from None


def known_settings(agent: type[Agent]) -> dict[str, dict[str, Setting]]:
    """Returns every setting of a run with this agent, grouped as in the command line's help."""
    wrappers = {}
    for switch, wrapper in WRAPPERS.items():
        wrappers[switch] = Setting(switch, bool, False, {"doc": summary_line(wrapper)})
        for name, setting in settings_of(wrapper).items():
            wrappers[f"{switch}_{name}"] = dataclasses.replace(setting, name=f"{switch}_{name}")
    run, wrapping = (
        {
            flat: dataclasses.replace(settings_of(group)[name], name=flat)
            for name, flat in flat_names(agent, group).items()
        }
        for group in (RunSettings, Wrapping)
    )
    taken = {*_RESERVED, *wrappers, *run, *wrapping}
    if clashes := sorted(taken & set(settings_of(agent))):
        raise BadInput(
            f"{agent.__name__} has a setting {clashes[0]}, but that name is reserved. Rename it."
        )
    return {
        "run": run,
        "agent": settings_of(agent),
        "agent wrapper": wrappers,
        "environment wrapper": wrapping,
    }


def summary_line(cls: type) -> str:
    return (cls.__doc__ or "").splitlines()[0]


def resolve(
    agent: AgentSource | None,
    env: Any,
    *,
    preset: str | None = None,
    file: Mapping[str, Any] | None = None,
    flags: Mapping[str, Any] | None = None,
    tuned: bool = True,
) -> Config:
    """Merges the sources of settings into one `Config`.

    Each source overrides those before it: the agent's defaults, the tuned preset, `preset`, `file`
    and `flags`. If the agent is given as an object, its own settings replace the first two.
    """
    file, flags = dict(file or {}), dict(flags or {})
    written_agent, written_env = file.pop("agent", None), file.pop("env", None)
    recorded = _table(file, "env_defaults")
    env = naming.env_from_file(written_env) if env is None else env
    agent = naming.agent_from_file(written_agent) if agent is None else agent
    env_name, (name, prototype, given) = naming.env_name(env), naming.unwrapped(agent)
    renamed = is_own_agent(name) and is_own_agent(written_agent)  # as when its module has moved
    if isinstance(agent, str) and written_agent not in (None, agent) and not renamed:
        raise BadInput(f"The config is for {written_agent}, not {agent}. Name that agent instead.")
    if file.pop("format", FORMAT) < 3:
        file = format_2_envs.for_agent(_with_former(file, type(prototype)), env_name, prototype)

    groups = known_settings(type(prototype)).values()
    known = {name: setting for group in groups for name, setting in group.items()}
    values = {name: setting.default for name, setting in known.items()}
    layers, run_names = [given], flat_names(type(prototype))
    named: list[dict[str, Any]] = []
    if tuned:
        family, declared = naming.lineage(type(prototype))
        unasked, named = presets.layers(family or name, aliases(env_name), preset, not given)
        if given:  # a named preset's base applies only where the object has its defaults
            layers += [{k: v for k, v in x.items() if given.get(k) == values[k]} for x in unasked]
        else:
            layers = [{k: v for k, v in each.items() if k not in declared} for each in unasked]
        layers += named
    tables: dict[str, dict[str, Any]] = {table: {} for table in _TABLES}
    chosen: list[frozenset[str]] = []
    wrapping_names = flat_names(type(prototype), Wrapping)
    for layer in (*layers, file, flags):
        layer = {_table_name(key): value for key, value in layer.items()}
        options, sweep = (_table(layer, table) for table in _TABLES)
        wrapping = {flat: options.pop(k) for k, flat in wrapping_names.items() if k in options}
        parsed = parse_values(known, wrapping) | parse_values(known, layer)
        # A number of devices is exact, unless the same source also sets auto_devices.
        values |= ({run_names["auto_devices"]: False} if "devices" in parsed else {}) | parsed
        chosen.append(frozenset([*parsed, *(key.replace("-", "_") for key in sweep)]))
        tables["env_options"] |= options
        # A single value in a later source cancels an earlier source's sweep of that setting.
        tables["sweep"] = {k: v for k, v in tables["sweep"].items() if k not in parsed}
        if fixed := sorted(sweep.keys() & set(run_names.values())):
            raise BadInput(f"{fixed[0]} cannot be swept. For several seeds use --seeds.")
        tables["sweep"] |= {key: _swept(known, key, listed) for key, listed in sweep.items()}
    for key, switch in _unused(values, tables["sweep"]).items():
        if key in tables["sweep"] or key in flags:
            raise BadInput(f"{key} has no effect without {switch}. Turn that on too.")
    own = frozenset(given).union(*chosen[-2 - len(named) :])
    options, sweep = (tables[table] for table in _TABLES)
    check_sweep(sweep, values[run_names["zip_sweep"]])
    # Recorded defaults apply only to the same environment.
    if env_name == written_env and isinstance(env, str):
        decided = _decided(options, sweep)
        unset = {k: x for k, x in recorded.items() if k not in decided}
        options = former_defaults(env, unset) | options
    return Config(name, env_name, values, options, sweep, prototype, env, own, chosen[-1], recorded)


def read_config(path: str | Path) -> dict[str, Any]:
    """Reads a config file. The table has the key "format" only if the file has an older format."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES:
            raise BadInput(f"{path} is over the limit of 1 MB. Is it the right file?")
        table = tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInput(
            f'{path} is not valid TOML: {error}. Write text in straight quotes, as in env = "ID", '
            "true and false in lower case, and lists as [1, 2]."
        ) from None
    return migrated(table, path)


def migrated(table: dict[str, Any], path: str | Path) -> dict[str, Any]:
    """Returns the table from `path`, with the settings added that preserve its original meaning."""
    if (written := Setting("format", int).parse(table.pop("format", FORMAT))) > FORMAT:
        raise BadInput(f"{path} has format {written}, newer than {FORMAT}. Upgrade jaxrl.")
    if written == 1 and ":" in (env := str(table.get("env"))) and not env.startswith("envpool:"):
        table.setdefault("image_layout", "channels-last")  # format 1 read every image this way
    if written < 3:
        table = format_2_envs.migrated(table, Path(path))
        table = _with_former(table, AGENTS.get(str(table.get("agent")), Agent))
        table["format"] = written  # a user's own agent is known only to `resolve`
    return table


def _with_former(table: dict[str, Any], agent: type) -> dict[str, Any]:
    """Adds the settings that formats 1 and 2 lacked, with values that reproduce their behaviour."""
    written = {name.replace("-", "_") for name in table}
    former = format_2.former_settings(agent, table)
    return table | {k: x for k, x in former.items() if k not in written}


def _table_name(key: str) -> str:
    return "env_options" if key == "env-options" else key


def _table(layer: dict[str, Any], name: str) -> dict[str, Any]:
    table = layer.pop(name, None) or {}
    if not isinstance(table, Mapping):
        raise BadInput(f"{name} must be a table of names and values, under [{name}].")
    return {key.replace("-", "_"): value for key, value in table.items()}


def _swept(known: Mapping[str, Setting], name: str, listed: Any) -> list[Any]:
    if not isinstance(listed, list | tuple) or not listed:
        raise BadInput(f"The sweep of {name} needs a list of values, such as {name} = [1, 2].")
    if name.startswith("env."):
        return list(listed)
    return [parse_values(known, {name: value})[name] for value in listed]


def _decided(options: Mapping[str, Any], sweep: Mapping[str, Any]) -> set[str]:
    """Returns the environment options that are set, swept or randomised."""
    drawn = options.get("randomize")
    swept = [name.removeprefix("env.") for name in sweep if name.startswith("env.")]
    names = [*options, *swept, *(drawn if isinstance(drawn, Mapping) else ())]
    return {name.removeprefix("randomize.") for name in names}


def _unused(values: Mapping[str, Any], sweep: Mapping[str, Any]) -> dict[str, str]:
    """Maps each setting of a disabled wrapper to the setting that turns the wrapper on."""
    off = [switch for switch in WRAPPERS if not values[switch] and switch not in sweep]
    return {f"{switch}_{name}": switch for switch in off for name in settings_of(WRAPPERS[switch])}


def _pick(values: Mapping[str, Any], cls: type, prefix: str = "") -> dict[str, Any]:
    return {name: values[prefix + name] for name in settings_of(cls)}


def _spell_none(value: Any) -> Any:
    """Replaces None with "none", since TOML has no null."""
    if isinstance(value, dict):
        return {key: _spell_none(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_none(item) for item in value]
    return "none" if value is None else value
