"""The agents, and the wrappers that add to any of them."""

from jaxrl.agents.a2c import A2C
from jaxrl.agents.normalize import NormalizeObservations, NormalizeRewards
from jaxrl.agents.ppo import PPO
from jaxrl.learning.wrapper import AgentWrapper
from jaxrl.types import Agent

__all__ = [
    "A2C",
    "PPO",
    "NormalizeObservations",
    "NormalizeRewards",
]

# The names that the command line, config files and the contract tests know.
AGENTS: dict[str, type[Agent]] = {
    "a2c": A2C,
    "ppo": PPO,
}
# Each name is a switch, and the prefix of that wrapper's settings. The first is the innermost.
WRAPPERS: dict[str, type[AgentWrapper]] = {
    "normalize_rewards": NormalizeRewards,
    "normalize_observations": NormalizeObservations,
}
