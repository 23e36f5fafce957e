"""Reads the settings of jaxrl 0.1 and 0.2, whose checkpoints need no further migration."""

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
}


def former_settings(agent: type, is_curious: bool = False) -> dict[str, Any]:
    """Returns the settings that format 1 or 2 implies for an agent class, which may be a user's."""
    found = [values for cls, values in _FORMER.items() if issubclass(agent, cls)]
    found += [{"curiosity_episodic": False}] * is_curious
    return {name: value for values in found for name, value in values.items()}
