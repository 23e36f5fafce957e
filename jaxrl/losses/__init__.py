"""Returns and losses as pure functions of arrays.

Time is the first axis, unless `axis` names another. Shapes must be equal, as nothing is broadcast.

Index t holds the reward and the flags that followed action t, and `next_values[t]` is the value of
the true next observation. The functions therefore work with both same-step and next-step resets.
Where both flags are set, `terminated` takes precedence. A float flag is read as the probability
that the episode ends in that way.

Targets and advantages carry no gradient. A boolean `mask` selects the valid entries, and a numeric
one weights them. A batch whose total weight is 0 gives 0. All sums are in float32 or wider.
"""

from jaxrl.losses.actor_critic import (
    categorical_entropy,
    policy_gradient_loss,
    ppo_clip_loss,
    standardize,
    value_loss,
)
from jaxrl.losses.curiosity import curiosity_bonus, forward_model_loss, inverse_model_loss
from jaxrl.losses.divergence import kl_estimate
from jaxrl.losses.feudal import goal_rewards, state_changes, transition_policy_loss
from jaxrl.losses.imagination import distillation_loss, event_loss, next_frame_loss
from jaxrl.losses.librarian import controller_loss
from jaxrl.losses.masking import masked_mean
from jaxrl.losses.returns import discounted_returns, gae, lambda_returns, n_step_returns, vtrace
from jaxrl.losses.soft import soft_policy_loss, soft_q_targets, temperature_loss
from jaxrl.losses.team import mixed_returns
from jaxrl.losses.unreal import (
    frame_prediction_loss,
    pixel_change,
    pixel_control_loss,
    reward_prediction_loss,
    word_prediction_loss,
)

__all__ = [
    "categorical_entropy",
    "controller_loss",
    "curiosity_bonus",
    "discounted_returns",
    "distillation_loss",
    "event_loss",
    "forward_model_loss",
    "frame_prediction_loss",
    "gae",
    "goal_rewards",
    "inverse_model_loss",
    "kl_estimate",
    "lambda_returns",
    "masked_mean",
    "mixed_returns",
    "n_step_returns",
    "next_frame_loss",
    "pixel_change",
    "pixel_control_loss",
    "policy_gradient_loss",
    "ppo_clip_loss",
    "reward_prediction_loss",
    "soft_policy_loss",
    "soft_q_targets",
    "standardize",
    "state_changes",
    "temperature_loss",
    "transition_policy_loss",
    "value_loss",
    "vtrace",
    "word_prediction_loss",
]
