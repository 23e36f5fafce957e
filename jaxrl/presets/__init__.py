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


def layers(agent: str, env_names: Sequence[str], name: str | None) -> list[dict[str, Any]]:
    """The tuned settings for an environment that goes by these names, then the named preset's."""
    own = [preset for preset in all_presets() if agent in preset.agents]
    chosen = [preset for preset in own if preset.name is None and preset.suits(env_names)]
    if name is not None:
        named = [preset for preset in own if preset.name == name]
        if not named:
            raise unknown(f"{agent} preset", name, [p.name for p in own if p.name])
        if not any(preset.suits(env_names) for preset in named):
            envs = ", ".join(glob for preset in named for glob in preset.envs)
            raise BadInput(f"The preset {name} is for {envs}, not {env_names[0]}. Leave it out.")
        chosen += [preset for preset in named if preset.suits(env_names)]
    return [preset.settings for preset in chosen]
