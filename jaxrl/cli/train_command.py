"""The `jaxrl train` command."""

import dataclasses
import os
import re
import time
from collections.abc import Sequence

from jaxrl.cli import flags
from jaxrl.cli.cluster import Cluster, reporting_loss
from jaxrl.cli.report import conclude
from jaxrl.cli.startup import find_local_code, make_recorded_devices
from jaxrl.errors import BadInput
from jaxrl.runs import run
from jaxrl.runs.config.layers import known_settings
from jaxrl.runs.config.naming import agent_class, is_own_teacher
from jaxrl.runs.config.run_settings import flat_names


@dataclasses.dataclass(kw_only=True)
class Task:
    env: str | None = None
    """The environment: a name from `jaxrl list`, envpool:ID, gymnasium:ID or my_module:factory."""
    env_option: flags.Pairs = dataclasses.field(default_factory=list)
    """Set an option of the environment. This flag can be repeated."""
    preset: str | None = None
    """A named preset from `jaxrl list`, or none to turn off the environment's tuned preset."""
    config: str | None = None
    """A TOML file of settings, such as a run's config.toml."""

    def __post_init__(self) -> None:
        find_local_code(env=self.env)
        make_recorded_devices(self.config)


@dataclasses.dataclass(kw_only=True)
class Train(Task):
    """Train an agent.

    Each source of settings overrides those before it: the defaults below, the tuned preset for the
    environment, --preset, --config, and flags.
    """

    out: str | None = None
    """The folder to write the run to. The default is a new folder under runs/."""
    sweep: flags.Pairs = dataclasses.field(default_factory=list)
    """NAME=V1,V2 trains with each value of a setting. Use env.NAME for an environment option."""
    cluster: Cluster = dataclasses.field(default_factory=Cluster)


def main(arguments: Sequence[str]) -> int:
    agent, arguments = flags.split_agent("train", arguments)
    groups = known_settings(agent_class(agent))
    options, settings = flags.parse_with_settings(Train, groups, f"train {agent}", arguments)
    sweep = {
        name: [flags.literal(value.strip()) for value in values.split(",")]
        for name, values in flags.named_values(options.sweep, "--sweep").items()
    }
    if options.out is None and options.cluster != Cluster():
        raise BadInput("Several processes need one folder that they all see. Give --out.")
    options.cluster.join()
    out = options.out or _new_folder(agent, options.env)
    names = flat_names(agent_class(agent))
    track, teacher = settings.get(names["track"], "none"), settings.get(names["teacher"], "")
    find_local_code(teacher=teacher)
    more = ["--track", track] * (track != "none") + options.cluster.flags()
    more += ["--teacher", teacher] * is_own_teacher(teacher)
    with reporting_loss(flags.resume_command(out, agent, options.env, *more)):
        summary = run(
            agent,
            options.env,
            out,
            preset=options.preset,
            config=options.config,
            env_options=flags.env_options(options.env_option),
            sweep=sweep,
            **settings,  # type: ignore[arg-type]
        )
    return conclude(summary, out, *more)


def _new_folder(agent: str, env: str | None) -> str:
    name = re.sub(r"[^\w.-]+", "-", f"{agent}-{env or 'config'}-{time.strftime('%Y%m%d-%H%M%S')}")
    path = os.path.join("runs", name)
    return f"{path}-{os.getpid()}" if os.path.exists(path) else path
