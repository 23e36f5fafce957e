"""Actor-critic reinforcement learning in JAX.

Names load on first use, so that `import jaxrl.losses` and `jaxrl --help` stay light.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxrl.importing import submodule

if TYPE_CHECKING:
    from jaxrl import (
        agents,
        distributions,
        envs,
        losses,
        runs,
        settings,
        spaces,
        training,
        tuning,
        types,
    )
    from jaxrl.envs import make_env
    from jaxrl.envs.check import check_env
    from jaxrl.errors import BadInput
    from jaxrl.runs import Policy, load
    from jaxrl.training import evaluate, init, iterate, train

__version__ = "0.3.0"
__all__ = [
    "BadInput",
    "Policy",
    "agents",
    "check_env",
    "distributions",
    "envs",
    "evaluate",
    "init",
    "iterate",
    "load",
    "losses",
    "make_env",
    "runs",
    "settings",
    "spaces",
    "testing",
    "train",
    "training",
    "tuning",
    "types",
]

_HOMES = {
    "BadInput": "errors",
    "Policy": "runs",
    "check_env": "envs.check",
    "evaluate": "training",
    "init": "training",
    "iterate": "training",
    "load": "runs",
    "make_env": "envs",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxrl.{_HOMES[name]}"), name)
    return submodule(__name__, name)


def __dir__() -> list[str]:
    return __all__
