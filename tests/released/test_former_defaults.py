"""defaults.json holds every agent's defaults in jaxrl 0.2.0, and is never edited."""

import json
from pathlib import Path

import pytest

from jaxrl import presets
from jaxrl.agents import AGENTS
from jaxrl.runs.config.format_2 import former_settings
from jaxrl.runs.config.layers import resolve

DEFAULTS = json.loads(Path(__file__).with_name("defaults.json").read_text())
FIXES = ("count_idle_steps", "predict_bonus")  # only a stored run keeps these


@pytest.mark.parametrize("name", DEFAULTS)
def test_one_preset_restores_them(name):
    agent = AGENTS[name](**presets.settings(name, "0.2"))
    former = {k: x for k, x in former_settings(AGENTS[name], {}).items() if k not in FIXES}
    expected = DEFAULTS[name] | former
    assert json.loads(json.dumps({key: getattr(agent, key) for key in expected})) == expected
    assert resolve(name, "Breakout-MinAtar", preset="0.2").make_agent({}) == agent


def test_a_stored_config_does_not_gain_the_episodic_bonus_of_a_newer_preset():
    env = "envpool:MiniGrid-KeyCorridorS4R3-v0"
    file = {"format": 2, "curiosity": True}
    assert resolve("ppo", env, flags={"curiosity": True}).make_agent({}).episodic
    assert not resolve("ppo", env, file=file).make_agent({}).episodic


def test_no_preset_leaves_the_defaults():
    assert resolve("ppo", "Breakout-MinAtar").make_agent({}) != AGENTS["ppo"]()
    assert resolve("ppo", "Breakout-MinAtar", preset="none").make_agent({}) == AGENTS["ppo"]()


def test_an_agent_object_gets_a_named_presets_base_where_it_has_defaults():
    named, given = (
        resolve(agent, "Pendulum-v1", preset="monte-carlo").values
        for agent in ("ppo", AGENTS["ppo"](initial_std=0.3))
    )
    assert not given["scale_rewards"]
    assert given == named | {"initial_std": 0.3}
