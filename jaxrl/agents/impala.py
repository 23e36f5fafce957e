"""IMPALA (Espeholt et al. 2018, arXiv:1802.01561): A2C with V-trace to correct for policy lag."""

from typing import Any

from jax import Array

from jaxrl.agents.a2c import A2C
from jaxrl.agents.ppo import PPO
from jaxrl.learning.windows import window_vtrace
from jaxrl.settings import inherited, traced
from jaxrl.types import Trajectory


class IMPALA(A2C):
    """A2C with V-trace, which lets it learn from rollouts that older parameters collected."""

    standardize_advantages: bool = inherited(A2C, "standardize_advantages", False)

    overlap: bool = inherited(PPO, "overlap")
    rho_max: float = traced(
        1.0, "V-trace clips each step's importance ratio at this value.", above=0
    )
    c_max: float = traced(
        1.0, "V-trace clips the importance ratios in the trace at this value.", above=0
    )

    @property
    def acts_with_lag(self) -> bool:
        return self.overlap

    def advantages(self, trajectory: Trajectory, values: Array) -> tuple[Array, Array]:
        """Computes V-trace. Without policy lag the importance ratios are 1, and it equals GAE."""
        log_probs: Any = trajectory.log_probs
        limits = {"rho_max": self.rho_max, "c_max": self.c_max}
        return window_vtrace(trajectory, values, log_probs, self.gamma, self.gae_lambda, **limits)
