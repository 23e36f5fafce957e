"""The agents, and the wrappers that add a feature to any agent."""

from jaxrl.agents.a2c import A2C
from jaxrl.agents.curiosity import Curious
from jaxrl.agents.feudal import Feudal
from jaxrl.agents.i2a import I2A
from jaxrl.agents.ic3net import IC3Net
from jaxrl.agents.imitation import BC, DAgger
from jaxrl.agents.impala import IMPALA
from jaxrl.agents.librarian import Librarian
from jaxrl.agents.normalize import NormalizeObservations, NormalizeRewards
from jaxrl.agents.ppo import PPO
from jaxrl.agents.pqn import PQN
from jaxrl.agents.sac import SAC
from jaxrl.agents.unreal import Unreal
from jaxrl.learning.wrapper import AgentWrapper
from jaxrl.types import Agent

__all__ = [
    "A2C",
    "BC",
    "I2A",
    "IMPALA",
    "PPO",
    "PQN",
    "SAC",
    "Curious",
    "DAgger",
    "Feudal",
    "IC3Net",
    "Librarian",
    "NormalizeObservations",
    "NormalizeRewards",
    "Unreal",
]

# The names by which the command line, config files and the tests of all agents refer to them.
AGENTS: dict[str, type[Agent]] = {
    "a2c": A2C,
    "ppo": PPO,
    "impala": IMPALA,
    "pqn": PQN,
    "sac": SAC,
    "bc": BC,
    "dagger": DAgger,
    "ic3net": IC3Net,
    "feudal": Feudal,
    "librarian": Librarian,
    "i2a": I2A,
    "unreal": Unreal,
}
# Each name is the flag that turns a wrapper on, and the prefix of that wrapper's settings. The
# first wrapper is the innermost.
WRAPPERS: dict[str, type[AgentWrapper]] = {
    wrapper.switch: wrapper for wrapper in (Curious, NormalizeRewards, NormalizeObservations)
}
