"""Tuned settings, as TOML files in this folder.

Each `[[preset]]` lists the `agents` that it suits and, as glob patterns, its `envs` (all, if left
out). One with a `name` applies when asked for; one without is the tuned default. Its other keys
are settings, as in a config file.
"""

import dataclasses
import fnmatch
import functools
import tomllib
from collections.abc import Sequence
from importlib import resources
from typing import Any

from jaxrl.errors import BadInput, unknown


@dataclasses.dataclass(frozen=True)
class Preset:
    agents: list[str]
    envs: list[str]
    name: str | None
    doc: str
    settings: dict[str, Any]

    def suits(self, env_names: Sequence[str]) -> bool:
        return any(fnmatch.fnmatchcase(name, glob) for name in env_names for glob in self.envs)


@functools.cache
def all_presets() -> list[Preset]:
    files = sorted(resources.files(__name__).iterdir(), key=lambda file: file.name)
    texts = [file.read_text("utf-8") for file in files if file.name.endswith(".toml")]
    return [
        Preset(t.pop("agents"), t.pop("envs", ["*"]), t.pop("name", None), t.pop("doc", ""), t)
        for text in texts
        for t in tomllib.loads(text)["preset"]
    ]


def tuned(agent: str, env_names: Sequence[str]) -> list[dict[str, Any]]:
    """The tuned settings for an environment that goes by these names. Later ones win."""
    unnamed = [p for p in all_presets() if agent in p.agents and p.name is None]
    return [preset.settings for preset in unnamed if preset.suits(env_names)]


def named(agent: str, env_names: Sequence[str], name: str) -> list[dict[str, Any]]:
    """The settings of the preset with this name, for such an environment. Later ones win."""
    own = [preset for preset in all_presets() if agent in preset.agents]
    if not (found := [preset for preset in own if preset.name == name]):
        raise unknown(f"{agent} preset", name, [p.name for p in own if p.name])
    if not any(preset.suits(env_names) for preset in found):
        envs = ", ".join(dict.fromkeys(glob for preset in found for glob in preset.envs))
        raise BadInput(f"The preset {name} is for {envs}, not {env_names[0]}. Leave it out.")
    return [preset.settings for preset in found if preset.suits(env_names)]
