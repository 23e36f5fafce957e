"""The settings that every gradient-trained agent has, and the optimiser that they describe."""

from typing import Literal

import optax
from jax.typing import ArrayLike

from jaxrl.settings import static, traced
from jaxrl.tuning.weights import Elementwise
from jaxrl.types import Agent

__all__ = ["Learner"]

_TINY = 1e-20  # keeps the square root differentiable at 0, for gradients through training


class Learner(Agent):
    """An agent with a batch size and an optimiser."""

    learning_rate: float = traced(3e-4, "The optimiser's step size.", low=0)
    num_envs: int = static(16, "Environments stepped together, over all devices.", low=1)
    rollout_length: int = static(128, "Steps in each environment between updates.", low=1)
    anneal_learning_rate: bool = static(False, "Lower the rate linearly to 0 over the run.")
    max_grad_norm: float | None = traced(
        0.5, "Limit on the gradient's global norm, or none.", above=0
    )
    optimizer: Literal["adam", "rmsprop", "sgd"] = static("adam", "The optimiser.")
    beta1: float = traced(0.9, "Adam's decay of the mean gradient.", low=0, below=1)
    beta2: float = traced(
        0.999, "Adam's and RMSprop's decay of the squared gradient.", low=0, below=1
    )
    epsilon: float = traced(1e-5, "Added outside the optimiser's square root.", above=0)
    precision: Literal["float32", "bfloat16"] = static(
        "float32", "The type of the networks' products. Weights and losses stay float32."
    )

    def make_optimizer(
        self,
        progress: ArrayLike = 0.0,
        learning_rate: float | None = None,
        max_grad_norm: float | None = None,
    ) -> optax.GradientTransformation:
        """The optimiser for one update. A second rate or limit defaults to the agent's own."""
        rate: ArrayLike = self.learning_rate if learning_rate is None else learning_rate
        limit = self.max_grad_norm if max_grad_norm is None else max_grad_norm
        if self.anneal_learning_rate:
            rate = rate * (1 - progress)
        scaling = {
            "adam": optax.scale_by_adam(self.beta1, self.beta2, self.epsilon, _TINY),
            "rmsprop": optax.scale_by_rms(self.beta2, self.epsilon, _TINY, eps_in_sqrt=False),
            "sgd": optax.identity(),
        }
        clip = optax.identity() if limit is None else optax.clip_by_global_norm(limit)
        chain = optax.chain(clip, scaling[self.optimizer], optax.scale_by_learning_rate(rate))  # type: ignore[arg-type]
        return Elementwise(*chain)
