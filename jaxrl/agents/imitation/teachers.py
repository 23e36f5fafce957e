"""DAgger's two kinds of teacher, a trained policy and a function, behind one call."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl.callbacks import call_python
from jaxrl.errors import BadInput
from jaxrl.learning import raw
from jaxrl.types import PyTree, Spec, TimeStep

MEMORY = 4096  # the numbers that a teacher may remember in each environment
# [T, B] rows and the teacher's [B, MEMORY] -> its [T, B] actions as float32, and its new memory.
Labeller = Callable[[TimeStep, Array], tuple[Array, Array]]


def labeller(teacher: Any, spec: Spec) -> Labeller:
    """Raises `BadInput` unless this teacher can act on the task."""
    policy = getattr(teacher, "__self__", teacher)  # `policy.predict` stands for its policy
    if hasattr(policy, "as_teacher"):
        actor = policy.as_teacher(spec)
        if actor.memory > MEMORY:
            raise BadInput(
                f"The teacher's recurrent state has {actor.memory} numbers, but dagger supports at "
                f"most {MEMORY}. Use a teacher with a smaller memory_size."
            )
        return functools.partial(_by_policy, actor, spec)
    if not callable(teacher):
        raise BadInput(
            "dagger needs a teacher. Give --teacher with a run folder or my_module:function. In "
            "Python, give DAgger a function or a jaxrl.Policy, as in teacher=Policy.load(folder)."
        )
    return functools.partial(_by_function, _for_rows(teacher, spec), spec)


def _by_policy(actor: Any, spec: Spec, steps: TimeStep, memory: Array) -> tuple[Array, Array]:
    def step(memory: Array, row: TimeStep) -> tuple[Array, Array]:
        others = {} if row.action_mask is None else {"action_mask": row.action_mask}
        obs = raw.raw_observation(spec, row.obs)
        action, memory, _ = actor.act(obs, memory, row.first, jax.random.key(0), others)
        return memory, action.astype(jnp.float32)

    used, actions = jax.lax.scan(jax.vmap(step), memory[:, : actor.memory], steps)
    return actions, jnp.asarray(memory).at[:, : actor.memory].set(used)


def _by_function(rule: Any, spec: Spec, steps: TimeStep, memory: Array) -> tuple[Array, Array]:
    given = raw.raw_observation(spec, steps.obs), *[steps.action_mask] * spec.action_mask
    given, valid = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (given, ~steps.last))
    actions = jnp.where(valid, raw.agent_action(spec, rule(given, valid), jnp).T, 0).T
    return actions.reshape(*steps.last.shape, *spec.action.shape), memory


def _for_rows(function: Callable[..., Any], spec: Spec) -> Callable[[Any, Array], PyTree]:
    """The function for [N] rows: compiled if it is written in JAX, or else called in Python."""
    shapes = raw.raw_action_shapes(spec)

    def one(*given: Any) -> PyTree:
        def shaped(like: Any, x: Any) -> Any:
            if x.size != like.size:
                raise BadInput(
                    f"The teacher gave an action of shape {x.shape}, but the environment's have "
                    f"{like.shape}. It is called with one observation at a time."
                )
            return x.reshape(like.shape).astype(np.float32)

        return jax.tree.map(shaped, shapes, raw.arranged(shapes, function(*given), "action"))

    def in_python(given: Any, valid: Any) -> PyTree:
        given, actions = jax.tree.map(np.array, given), _blank(shapes, len(valid))
        for row in np.flatnonzero(valid):
            action = one(*jax.tree.map(operator.itemgetter(row), given))
            for rows, part in zip(jax.tree.leaves(actions), jax.tree.leaves(action), strict=True):
                rows[row] = part
        known = np.isfinite(raw.agent_action(spec, actions, np)).reshape(len(valid), -1).all(1)
        if len(wrong := np.flatnonzero(np.asarray(valid) & ~known)):
            action = jax.tree.map(operator.itemgetter(wrong[0]), actions)
            raise BadInput(f"The teacher gave {action}, which is not in {spec.action}.")
        return actions

    if _is_written_in_jax(function, spec):
        return lambda given, valid: jax.vmap(one)(*given)
    return lambda given, valid: call_python(in_python, _blank(shapes, len(valid)), given, valid)


def _is_written_in_jax(function: Callable[..., Any], spec: Spec) -> bool:
    """Whether it answers NumPy's zeros with JAX's arrays. JAX may not run within a callback."""
    obs = raw.raw_observation(spec, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), spec.obs))
    masks = [np.ones(sum(spaces.sizes_of(spec.action)), bool)] * spec.action_mask
    try:
        with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
            action = function(obs, *masks)
    except Exception:  # zeros may be no observation; any other fault comes again in training
        return False
    if not any(isinstance(x, jax.Array) for x in jax.tree.leaves(action)):
        return False
    try:
        jax.eval_shape(function, obs, *masks)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise BadInput(
            "The teacher uses JAX, but cannot be compiled. Replace each `if` on the observation by "
            "jnp.where, or write the teacher with NumPy alone."
        ) from error
    return True


def _blank(shapes: PyTree, rows: int) -> PyTree:
    return jax.tree.map(lambda like: np.zeros((rows, *like.shape), np.float32), shapes)
