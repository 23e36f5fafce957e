"""Returns and losses as pure functions of arrays.

Time comes first and any batch axes follow. Shapes must be equal: nothing is broadcast. Row t holds
the reward and the flags that followed action t, and `next_values[t]` is the value of the true next
observation, so the functions suit same-step and next-step resets alike. Where both flags are set,
`terminated` wins. Targets and advantages carry no gradient. `mask` selects the valid entries, and
a batch with none gives 0. Everything accumulates in float32 or wider.
"""

from jaxrl.losses.actor_critic import (
    categorical_entropy,
    policy_gradient_loss,
    ppo_clip_loss,
    standardize,
    value_loss,
)
from jaxrl.losses.returns import discounted_returns, gae, n_step_returns

__all__ = [
    "categorical_entropy",
    "discounted_returns",
    "gae",
    "n_step_returns",
    "policy_gradient_loss",
    "ppo_clip_loss",
    "standardize",
    "value_loss",
]
