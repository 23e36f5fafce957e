"""Learning from a teacher: behaviour cloning and DAgger."""

from jaxrl.agents.imitation.bc import BC as BC
from jaxrl.agents.imitation.dagger import DAgger as DAgger
