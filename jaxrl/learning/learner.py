"""The settings that all gradient-trained agents share, and the optimiser built from them."""

from typing import Any, Literal

import optax
from jax.typing import ArrayLike

from jaxrl.settings import static, traced
from jaxrl.tuning.fitting import Elementwise
from jaxrl.types import Agent

__all__ = ["Learner"]

OptimizerName = Literal["adam", "rmsprop", "sgd", "adamw", "radam", "muon"]

_TINY = 1e-20  # keeps the square root differentiable at 0, for gradients through training


class Learner(Agent):
    """The base class of agents that have a rollout size and an optimiser."""

    learning_rate: float = traced(3e-4, "The optimiser's learning rate.", low=0)
    num_envs: int = static(
        16, "The number of parallel environments, in total over all devices.", low=1
    )
    rollout_length: int = static(
        128, "The number of steps in each environment between updates.", low=1
    )
    anneal_learning_rate: bool = static(
        False, "Lower the learning rate linearly to 0 over the run."
    )
    max_grad_norm: float | None = traced(
        0.5, "Clip the gradient to this global norm, or none for no gradient clipping.", above=0
    )
    optimizer: OptimizerName = static("adam", "The optimiser. For another, override update_rule.")
    beta1: float = traced(0.9, "Adam's decay rate for the mean of the gradient.", low=0, below=1)
    beta2: float = traced(
        0.999,
        "Adam's and RMSprop's decay rate for the mean of the squared gradient.",
        low=0,
        below=1,
    )
    epsilon: float = traced(
        1e-5, "The optimiser's epsilon, which is added outside the square root.", above=0
    )
    precision: Literal["float32", "bfloat16"] = static(
        "float32",
        "The dtype of the networks' matrix products. Parameters and losses stay in float32.",
    )
    weight_decay: float | None = traced(
        None,
        "Decoupled weight decay, which is multiplied by the learning rate. With none it is 0, or "
        "0.01 for adamw.",
        low=0,
    )

    def make_optimizer(
        self,
        progress: ArrayLike = 0.0,
        learning_rate: float | None = None,
        max_grad_norm: float | None = None,
    ) -> optax.GradientTransformation:
        """Builds the optimiser for one update: gradient clipping, followed by `update_rule`.

        `learning_rate` and `max_grad_norm` default to the agent's settings. The learning rate is
        annealed by `progress` if `anneal_learning_rate` is set.
        """
        rate: ArrayLike = self.learning_rate if learning_rate is None else learning_rate
        limit = self.max_grad_norm if max_grad_norm is None else max_grad_norm
        clip = optax.identity() if limit is None else optax.clip_by_global_norm(limit)
        rule = self.update_rule(annealed(rate, progress, self.anneal_learning_rate))
        both = optax.chain(clip, rule)
        return Elementwise(*both) if isinstance(rule, Elementwise) else both

    def update_rule(self, learning_rate: Any) -> optax.GradientTransformation:
        """Returns the optax transformation that turns clipped gradients into parameter updates.

        Override it to use any other optax optimiser.
        """
        name, decay = self.optimizer, self.weight_decay
        if decay is None and name == "adamw":
            decay = 0.01
        moments = self.beta1, self.beta2, self.epsilon, _TINY
        if name == "muon":
            return optax.contrib.muon(
                learning_rate,
                eps=self.epsilon,
                weight_decay=0.0 if decay is None else decay,
                adam_b1=self.beta1,
                adam_b2=self.beta2,
                adam_eps_root=_TINY,
                adam_weight_decay=0.0 if decay is None else decay,
            )
        scaling = {
            "adam": optax.scale_by_adam(*moments),
            "adamw": optax.scale_by_adam(*moments),
            "radam": optax.scale_by_radam(*moments),
            "rmsprop": optax.scale_by_rms(*moments[1:], eps_in_sqrt=False),
            "sgd": optax.identity(),
        }[name]
        decays = [] if decay is None else [optax.add_decayed_weights(decay)]
        return Elementwise(
            *optax.chain(scaling, *decays, optax.scale_by_learning_rate(learning_rate))
        )


def annealed(value: ArrayLike, progress: ArrayLike, anneals: bool) -> ArrayLike:
    """Returns `value`, lowered linearly to 0 over the run if `anneals` is true."""
    return value * (1 - progress) if anneals else value
