"""Presets: stored settings, kept as TOML files in this folder.

Each `[[preset]]` lists the `agents` that it suits, and its `envs` as glob patterns. Without `envs`,
it suits every environment. A preset with a `name` applies only when it is asked for. One without a
name is a tuned preset, which applies automatically. A preset with a `base` was tuned starting from
that named preset instead of the defaults. All other keys are settings, as in a config file.
"""

import dataclasses
import fnmatch
import functools
import tomllib
from collections.abc import Sequence
from importlib import resources
from typing import Any

from jaxrl.errors import BadInput, unknown

__all__ = ["settings"]

_HEADER: dict[str, Any] = {"agents": [], "envs": ["*"], "name": None, "doc": "", "base": None}
_UNTUNED = ("none", "0.2")  # with these names, no tuned preset applies


@dataclasses.dataclass(frozen=True)
class Preset:
    agents: list[str]
    envs: list[str]
    name: str | None
    doc: str
    base: str | None
    settings: dict[str, Any]

    def suits(self, env_names: Sequence[str]) -> bool:
        return any(fnmatch.fnmatchcase(name, glob) for name in env_names for glob in self.envs)


@functools.cache
def all_presets() -> list[Preset]:
    files = sorted(resources.files(__name__).iterdir(), key=lambda file: file.name)
    texts = [file.read_text("utf-8") for file in files if file.name.endswith(".toml")]
    return [
        Preset(*(table.pop(key, default) for key, default in _HEADER.items()), table)  # type: ignore[call-arg]
        for text in texts
        for table in tomllib.loads(text)["preset"]
    ]


def layers(
    agent: str, env_names: Sequence[str], name: str | None = None, with_tuned: bool = True
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Returns the settings that apply automatically, and those of the preset called `name`.

    `env_names` are the names of one environment. In each list, later settings override earlier
    ones.
    """
    own = [preset for preset in all_presets() if agent in preset.agents]
    with_tuned &= name not in _UNTUNED
    tuned = [p for p in own if p.name is None and p.suits(env_names) and with_tuned]
    named = [] if name in (None, "none") else _named(agent, own, env_names, str(name))
    bases = [p for p in own if p.name and p.name in {each.base for each in tuned + named}]
    return [p.settings for p in bases + tuned], [p.settings for p in named]


def settings(agent: str, name: str) -> dict[str, Any]:
    """Returns the settings of a named preset, as in `PPO(**settings("ppo", "0.2"))`.

    The preset must suit every environment. Other presets also hold settings for wrappers and for
    the run, so pass those presets to `runs.run` instead.
    """
    unasked, named = layers(agent, ["every environment"], name)
    return {key: value for layer in unasked + named for key, value in layer.items()}


def _named(agent: str, own: list[Preset], env_names: Sequence[str], name: str) -> list[Preset]:
    if not (found := [preset for preset in own if preset.name == name]):
        raise unknown(f"{agent} preset", name, ["none", *(p.name for p in own if p.name)])
    if not any(preset.suits(env_names) for preset in found):
        envs = ", ".join(dict.fromkeys(glob for preset in found for glob in preset.envs))
        raise BadInput(f"The preset {name} is for {envs}, not {env_names[0]}. Leave it out.")
    return [preset for preset in found if preset.suits(env_names)]
