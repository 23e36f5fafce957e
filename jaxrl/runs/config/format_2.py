"""Reads the settings of jaxrl 0.1 and 0.2, whose checkpoints need no further migration."""

from collections.abc import Mapping
from typing import Any

from jaxrl import agents
from jaxrl.learning.scaling import ScalingLearner
from jaxrl.types import Agent

# The settings that those releases lacked, with the values that reproduce their behaviour.
_FORMER: dict[type, dict[str, Any]] = {
    Agent: {"count_idle_steps": True},
    ScalingLearner: {"scale_observations": False, "scale_rewards": False},
    agents.I2A: {"scale_rewards": False, "model_optimizer": "adam"},
    agents.PPO: {"scale_actions": False, "anneal_entropy": False},
    agents.A2C: {"scale_actions": False},
    agents.SAC: {"layer_norm": False, "critics": 2, "n_step": 1},
    agents.Unreal: {"predict_bonus": True},
    agents.Curious: {"curiosity_episodic": False},
}


def former_settings(agent: type, table: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what format 1 or 2 implies for an agent class and the wrappers in `table`."""
    wrappers = [x for x in _FORMER if table.get(getattr(x, "switch", "")) is True]
    found = [values for cls, values in _FORMER.items() if issubclass(agent, cls) or cls in wrappers]
    return {name: value for values in found for name, value in values.items()}
