"""The `jaxrl list` command."""

import dataclasses
import textwrap
from collections.abc import Sequence

from jaxrl.agents import AGENTS
from jaxrl.cli import DONE, flags
from jaxrl.cli.report import print_table
from jaxrl.envs.registry import env_names
from jaxrl.envs.suites import SUITES, Suite
from jaxrl.presets import all_presets


@dataclasses.dataclass
class List:
    """Show the agents, environments, suites and presets."""


def main(arguments: Sequence[str]) -> int:
    flags.parse(List, "list", arguments)
    print_table(["agent", ""], flags.agent_lines().items())
    print("\nenvironments")
    print(_wrapped([*env_names(), "SUITE:ID", "my_module:factory"]))
    print()
    print_table(["suite", "runs on", "for example", "installed"], map(_row, SUITES.values()))
    print("\ntuned settings, used by default")
    for agent in AGENTS:
        tuned = [p for p in all_presets() if agent in p.agents and p.name is None]
        if envs := list(dict.fromkeys(env for preset in tuned for env in preset.envs)):
            print(_wrapped([f"{agent}: {envs[0]}", *envs[1:]]))
    print()
    named = [p for p in all_presets() if p.name and p.doc]
    print_table(["preset", "for", ""], ([str(p.name), ", ".join(p.agents), p.doc] for p in named))
    return DONE


def _row(suite: Suite) -> list[str]:
    state = "yes" if suite.is_installed else f"no: {suite.install_command}"
    return [suite.prefix, suite.runs_on, f"{suite.prefix}:{suite.example}", state]


def _wrapped(names: Sequence[str]) -> str:
    text = ", ".join(names)
    return textwrap.fill(
        text, 98, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
    )
