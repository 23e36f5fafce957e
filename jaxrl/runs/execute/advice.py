"""Warnings about a run that raises no error, but will not do what its user expects."""

from jaxrl.learning.learner import Learner
from jaxrl.runs.config.layers import Config

_OF_THE_RULE = ("optimizer", "beta1", "beta2", "epsilon", "weight_decay")
_READ_BY = {
    "make_optimizer": ("anneal_learning_rate", "max_grad_norm", *_OF_THE_RULE),
    "update_rule": _OF_THE_RULE,
}


def on_replaced_settings(config: Config) -> str | None:
    """Returns a warning if the user changed a setting but overrode the method that reads it."""
    kind = type(agent := config.prototype)
    changed = {x for x in config.given if config.values.get(x) != getattr(kind, x, None)}
    for method, names in _READ_BY.items():
        found = [name for name in names if name in changed or name in config.sweep]
        if (
            found
            and isinstance(agent, Learner)
            and getattr(kind, method) is not getattr(Learner, method)
        ):
            return (
                f"{kind.__name__} overrides {method}, so {', '.join(found)} will have no effect "
                "unless that method reads the setting or calls super()."
            )
    return None
