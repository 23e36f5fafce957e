"""Host environments: pools that step outside JAX, driven by the same loop.

A host environment is batched already, and resets itself on the step after an episode ends. Its
`reset` builds a pool, so it needs concrete keys. Its `step` calls the pool from within a compiled
program when it is traced, and directly when it is not.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl.callbacks import call_python
from jaxrl.envs.foreign import split_mask
from jaxrl.errors import BadInput
from jaxrl.settings import opaque
from jaxrl.spaces import Box
from jaxrl.types import Env, PyTree, Spec, TimeStep


class Outcome(NamedTuple):
    """What a pool returns, in its own layout and types. Each array is [B, ...]."""

    obs: PyTree
    reward: Array | np.ndarray
    terminated: Array | np.ndarray
    truncated: Array | np.ndarray
    info: dict[str, Array]

    @staticmethod
    def start(obs: PyTree, info: dict[str, Array], count: int) -> "Outcome":
        no = np.zeros(count, bool)
        return Outcome(obs, np.zeros(count, np.float32), no, no, info)


class Pool:
    """B running environments. It compares by identity, because programs are compiled for it."""

    def __init__(self, start: Outcome) -> None:
        self.start = start
        self.handle = np.zeros(1, np.uint8)  # passes through each compiled step, to order them

    def step(self, actions: np.ndarray) -> Outcome:
        raise NotImplementedError

    def render(self) -> np.ndarray:
        """A picture of the first environment."""
        raise NotImplementedError

    def close(self) -> None:
        """Frees the environments now. JAX's caches keep a pool that a program was traced for."""
        raise NotImplementedError

    def traced_step(self, handle: Array, actions: Array) -> tuple[Array, Outcome]:
        """`step` within a compiled program."""
        arrays = jax.eval_shape(lambda *tree: tree, self.start.obs, self.start.info)
        # Each array that crosses costs more than a simple environment's step, so three are joined.
        joined = jax.ShapeDtypeStruct((3, len(actions)), np.float32)

        def step(_: Array, actions: Array) -> PyTree:
            obs, *scalars, info = self.step(np.asarray(actions))
            cast = jax.tree.map(lambda like, x: np.asarray(x, like.dtype), arrays, (obs, info))
            return self.handle, np.array(scalars, np.float32), cast

        handle, (reward, terminated, truncated), (obs, info) = call_python(
            step, (self.handle, joined, arrays), handle, actions
        )
        return handle, Outcome(obs, reward, terminated > 0, truncated > 0, info)


class HostState(struct.PyTreeNode):
    """It refers to a pool and keeps it alive. Stepping an older copy does not turn time back."""

    pool: Pool = struct.field(pytree_node=False)
    handle: Array | np.ndarray
    last: Array  # [B]; the next step only resets

    def close(self) -> None:
        """Frees the pool. No program that was compiled for it may run afterwards."""
        self.pool.close()


class HostEnv(Env):
    """The base of environments that run in a `Pool`."""

    described: Spec = opaque()

    @property
    def on_host(self) -> bool:
        return True

    @property
    def spec(self) -> Spec:
        return self.described

    def open(self, seeds: list[int]) -> Pool:
        """Builds and resets a pool, with one environment for each seed."""
        raise NotImplementedError

    def observe(self, outcome: Outcome) -> tuple[PyTree, dict[str, Array]]:
        """The observations as `spec` lays them out, and the stats. It runs on the device."""
        return outcome.obs, {}

    def reset(self, key: Array, progress: ArrayLike) -> tuple[HostState, TimeStep]:
        if isinstance(key, jax.core.Tracer):
            raise BadInput(
                "A host environment cannot start under jit or vmap. Call train and evaluate as "
                "they are, once for each seed; they compile what they can."
            )
        pool = self.open(_seeds(key).tolist())
        timestep = _timestep(self, pool.start, np.ones(len(key), bool))
        return HostState(pool, pool.handle, timestep.last), timestep

    def step(
        self, state: HostState, action: Array, key: Array, progress: ArrayLike
    ) -> tuple[HostState, TimeStep]:
        traced = any(isinstance(x, jax.core.Tracer) for x in (action, state.last))
        if isinstance(space := self.spec.action, Box):
            # After a NaN the window is still played to its end, and must not crash the simulator.
            numpy = jnp if traced else np
            action = numpy.clip(numpy.nan_to_num(numpy.asarray(action)), space.low, space.high)
        if traced:
            handle, outcome = state.pool.traced_step(jnp.asarray(state.handle), action)
            state = state.replace(handle=handle)
        else:
            outcome = state.pool.step(np.asarray(action))
        timestep = _timestep(self, outcome, state.last)
        return state.replace(last=timestep.last), timestep

    def render(self, state: HostState, extras: PyTree = None) -> np.ndarray:
        return state.pool.render()


@jax.jit
@jax.vmap
def _seeds(key: Array) -> Array:
    """Hashed, because consecutive seeds would let the pools of neighbouring runs share streams."""
    return jax.random.bits(key, dtype=jnp.uint32) >> 1


@jax.jit
def _timestep(env: HostEnv, outcome: Outcome, first: Array) -> TimeStep:
    obs, stats = env.observe(outcome)
    obs, mask = split_mask(obs)
    terminated = jnp.asarray(outcome.terminated, bool)
    return TimeStep(
        obs=jax.tree.map(lambda space, x: x.astype(space.dtype), env.spec.obs, obs),
        first=first,
        last=terminated | outcome.truncated,
        reward=jnp.asarray(outcome.reward, jnp.float32),
        terminated=terminated,
        action_mask=None if mask is None else mask.astype(bool),
        stats=stats,
    )
