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
from jaxrl.losses.curiosity import curiosity_bonus, forward_model_loss, inverse_model_loss
from jaxrl.losses.feudal import goal_rewards, state_changes, transition_policy_loss
from jaxrl.losses.imagination import distillation_loss, event_loss, next_frame_loss
from jaxrl.losses.librarian import controller_loss
from jaxrl.losses.returns import discounted_returns, gae, n_step_returns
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
    "mixed_returns",
    "n_step_returns",
    "next_frame_loss",
    "pixel_change",
    "pixel_control_loss",
    "policy_gradient_loss",
    "ppo_clip_loss",
    "reward_prediction_loss",
    "standardize",
    "state_changes",
    "transition_policy_loss",
    "value_loss",
    "word_prediction_loss",
]
