"""FeUdal Networks: the agent, and the networks that only it uses."""

from jaxrl.agents.feudal.agent import Feudal as Feudal
