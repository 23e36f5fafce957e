"""The language-grounded agent, with the networks that only it uses."""

from jaxrl.agents.unreal.agent import Unreal as Unreal
