"""Warnings about a run that goes on without an error, but not as its user expects."""

from collections.abc import Mapping

import numpy as np

from jaxrl.learning.learner import Learner, overrides
from jaxrl.runs.config.layers import Config, Run

_HUGE_LOSS = 1e7  # the squared error of a return that is off by thousands
_OF_THE_RULE = ("optimizer", "beta1", "beta2", "epsilon", "weight_decay")
_READ_BY = {
    "make_optimizer": ("anneal_learning_rate", "max_grad_norm", *_OF_THE_RULE),
    "update_rule": _OF_THE_RULE,
}


def on_replaced_settings(config: Config) -> dict[str, str]:
    """Settings that the user changed, though the method that reads them is overridden."""
    kind = type(agent := config.prototype)
    changed = {x for x in config.given if config.values.get(x) != getattr(kind, x, None)}
    for method, names in _READ_BY.items():
        found = [name for name in names if name in changed or name in config.sweep]
        if found and isinstance(agent, Learner) and overrides(agent, Learner, method):
            text = (
                f"{kind.__name__} overrides {method}, so {', '.join(found)} will have no effect "
                "unless that method reads the setting or calls super()."
            )
            return {"replaced settings": text}
    return {}


def on_rewards(config: Config, runs: list[Run], means: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Beside a critic's huge gradient, the clipping of the norm leaves the policy none."""
    for name in sorted((name for name in means if name.endswith("loss")), key=len, reverse=True):
        for index in np.flatnonzero(np.isfinite(means[name]) & (means[name] > _HUGE_LOSS)):
            run = runs[index]
            if not (config.values | run.overrides)["normalize_rewards"]:
                text = (
                    f"Run {run.number} has a {name} of {means[name][index]:.1e}. If its rewards "
                    "are that large, the policy will hardly learn: use --normalize-rewards, or "
                    "--reward-scale."
                )
                return {"rewards": text}
    return {}
