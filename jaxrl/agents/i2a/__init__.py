"""Imagination-augmented agents, with their networks and environment model."""

from jaxrl.agents.i2a.agent import I2A as I2A
