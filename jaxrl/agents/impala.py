"""IMPALA (Espeholt et al. 2018, arXiv:1802.01561): A2C that corrects for a lag with V-trace."""

from dataclasses import KW_ONLY
from typing import Any

from jax import Array

from jaxrl.agents.a2c import A2C
from jaxrl.agents.ppo import PPO
from jaxrl.errors import BadInput
from jaxrl.learning.learner import overrides
from jaxrl.learning.windows import window_vtrace
from jaxrl.settings import inherited, traced
from jaxrl.types import Spec, Trajectory


class IMPALA(A2C):
    """A2C with V-trace, which lets it learn from what older weights played."""

    standardize_advantages: bool = inherited(A2C, "standardize_advantages", False)

    _: KW_ONLY
    overlap: bool = inherited(PPO, "overlap")
    rho_max: float = traced(1.0, "The limit on a step's probability ratio.", above=0)
    c_max: float = traced(1.0, "The limit on that ratio in the trace.", above=0)

    @property
    def acts_with_lag(self) -> bool:
        return self.overlap

    def check(self, spec: Spec, devices: int = 1) -> None:
        super().check(spec, devices)
        if overrides(self, A2C, "advantages"):
            raise BadInput(
                "IMPALA's advantages are V-trace's. Override them in A2C, or `loss` here."
            )

    def _targets(self, trajectory: Trajectory, values: Array, log_probs: Array) -> Any:
        """With no lag the ratios are 1, and V-trace is GAE."""
        limits = {"rho_max": self.rho_max, "c_max": self.c_max}
        return window_vtrace(trajectory, values, log_probs, self.gamma, self.gae_lambda, **limits)
