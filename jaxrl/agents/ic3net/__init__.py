"""IC3Net, with the networks that only it uses."""

from jaxrl.agents.ic3net.agent import IC3Net as IC3Net
