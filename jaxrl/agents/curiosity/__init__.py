"""The Intrinsic Curiosity Module, with the networks that only it uses."""

from jaxrl.agents.curiosity.agent import Curious as Curious
