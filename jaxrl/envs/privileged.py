"""Entries of an observation that only the critic sees, as in Pinto et al. (2017).

The constant "privileged" of a spec lists their names.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxrl.envs.wrappers import EnvWrapper
from jaxrl.errors import BadInput
from jaxrl.types import PRIVILEGED, PyTree


def for_the_critic(obs: PyTree) -> dict[str, Any]:
    """Returns the constant "privileged" for a suite that marks such entries by their names."""
    names = obs if isinstance(obs, Mapping) else ()
    hidden = tuple(name for name in names if name.startswith(PRIVILEGED))
    return {PRIVILEGED: hidden} if hidden else {}


def shown_to_the_actor(env: Any) -> Any:
    """Returns the same environment with its privileged entries visible to the actor too."""
    if PRIVILEGED not in env.spec.constants:
        return env
    if "described" in vars(env):
        constants = {k: x for k, x in env.spec.constants.items() if k != PRIVILEGED}
        return env.replace(described=dataclasses.replace(env.spec, constants=constants))
    if isinstance(env, EnvWrapper):
        return env.replace(env=shown_to_the_actor(env.env))
    raise BadInput(
        f"{type(env).__name__} names its privileged entries in its own spec, which "
        "actor_sees_privileged cannot change. Take them out of the spec's constants."
    )
