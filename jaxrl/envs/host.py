"""Host environments, which run outside JAX but are driven by the same training loop.

A host environment is already batched: its copies form a pool. Each copy resets itself on the step
after its episode ends. `reset` builds a pool, so it needs concrete keys. When `step` is traced, it
calls the pool from within the compiled program. Otherwise it calls the pool directly.
"""

import contextlib
import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl.callbacks import call_python
from jaxrl.errors import BadInput
from jaxrl.settings import opaque
from jaxrl.types import Env, PyTree, Spec, TimeStep


class Outcome(NamedTuple):
    """What a pool returns, in its own layout and types. Each array is [B, ...]."""

    obs: PyTree
    reward: Any
    terminated: Any
    truncated: Any  # for a team it has no agent axis, and means that the episode is over
    info: dict[str, Any]  # the time step gets "mask", "alive" and "state"; the pool uses the rest

    @staticmethod
    def start(obs: PyTree, info: dict[str, Array], count: int) -> "Outcome":
        no = np.zeros(count, bool)
        return Outcome(obs, np.zeros(count, np.float32), no, no, info)


class Pool:
    """A batch of B running environments.

    Pools are compared by identity, because programs are compiled for a particular pool.
    """

    is_retired = False

    def __init__(self, start: Outcome) -> None:
        self.start = start
        self.handle = np.zeros(1, np.uint8)  # passes through each compiled step, to order them
        self.holders: set[int] = set()

    def step(self, actions: np.ndarray) -> Outcome:
        raise NotImplementedError

    def render(self) -> np.ndarray:
        """Returns a picture of the first environment."""
        raise NotImplementedError

    def close(self) -> None:
        """Frees the environments now."""
        raise NotImplementedError

    def hold(self, handle: Array | np.ndarray) -> None:
        """Keeps the pool open until every array that was passed here has been dropped.

        Waiting for the pool itself to be dropped would close it too late, because JAX's caches keep
        any pool that a program was traced for.
        """
        if id(handle) not in self.holders:
            self.holders.add(id(handle))
            weakref.finalize(handle, self._release, id(handle)).atexit = False

    def _release(self, holder: int) -> None:
        self.holders.discard(holder)
        if not self.holders:
            finish_steps()
            self.close()

    def traced_step(self, handle: Array, actions: Array) -> tuple[Array, Outcome]:
        """Calls `step` from within a compiled program."""
        like, count = jax.eval_shape(lambda start: start, self.start), len(actions)
        # Transferring an array costs more than a simple environment's step, so most are joined.
        small, structure = jax.tree.flatten(like._replace(obs=None))
        widths = [x.size // count for x in small]
        joined = jax.ShapeDtypeStruct((count, sum(widths)), np.float32)

        def step(_: Array, actions: Array) -> PyTree:
            outcome = self.step(np.asarray(actions))
            obs = jax.tree.map(lambda like, x: np.asarray(x, like.dtype), like.obs, outcome.obs)
            columns = [x.reshape(count, -1) for x in jax.tree.leaves(outcome._replace(obs=None))]
            return self.handle, np.concatenate(columns, 1, dtype=np.float32), obs

        handle, table, obs = call_python(step, (self.handle, joined, like.obs), handle, actions)
        pairs = zip(jax.lax.split(table, widths, 1), small, strict=True)
        arrays = [x.reshape(like.shape).astype(like.dtype) for x, like in pairs]
        return handle, jax.tree.unflatten(structure, arrays)._replace(obs=obs)


def finish_steps() -> None:
    """Waits for this thread's programs, which may still be stepping a pool."""
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # their results raise it too
        jax.effects_barrier()


class HostState(struct.PyTreeNode):
    """A reference that keeps a pool open. Stepping an older copy does not rewind the pool."""

    pool: Pool = struct.field(pytree_node=False)
    handle: Array | np.ndarray
    last: Array  # [B]; the next step only resets

    def __post_init__(self) -> None:
        handle = self.handle
        if isinstance(handle, jax.Array | np.ndarray) and not isinstance(handle, jax.core.Tracer):
            self.pool.hold(handle)

    def close(self) -> None:
        """Frees the pool. No program that was compiled for it may run afterwards."""
        self.pool.close()

    def retire(self) -> None:
        """Marks this state as finished, so that the next pool may reuse its environments."""
        self.pool.is_retired = True


class HostEnv(Env):
    """The base class of environments that run in a `Pool`."""

    described: Spec = opaque()

    @property
    def on_host(self) -> bool:
        return True

    @property
    def spec(self) -> Spec:
        return self.described

    @property
    def blank_stats(self) -> dict[str, np.ndarray]:
        """Zeros shaped like one time step's stats, used to size an update before a pool starts."""
        return {}

    @property
    def is_scarce(self) -> bool:
        """Whether it may be impossible to open more copies than training already uses."""
        return False

    def open(self, seeds: list[int]) -> Pool:
        """Builds and resets a pool, with one environment for each seed."""
        raise NotImplementedError

    def observe(self, outcome: Outcome) -> tuple[Outcome, dict[str, Array]]:
        """Returns the outcome in the layout of `spec`, and the stats. This runs on the device."""
        return outcome, {}

    def reset(self, key: Array, progress: ArrayLike) -> tuple[HostState, TimeStep]:
        if isinstance(key, jax.core.Tracer):
            raise BadInput(
                "A host environment cannot start under jit or vmap. Call train and evaluate as "
                "they are, once for each seed; they compile what they can."
            )
        pool = self.open(_seeds(key).tolist())
        timestep = _timestep(self, pool.start, np.ones(len(key), bool))
        return HostState(pool, jnp.array(pool.handle), timestep.last), timestep

    def step(
        self, state: HostState, action: Array, key: Array, progress: ArrayLike
    ) -> tuple[HostState, TimeStep]:
        traced = any(isinstance(x, jax.core.Tracer) for x in (action, state.last))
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
    """Hashes keys into seeds. With consecutive seeds, neighbouring runs would share streams."""
    return jax.random.bits(key, dtype=jnp.uint32) >> 1


@jax.jit
def _timestep(env: HostEnv, outcome: Outcome, first: Array) -> TimeStep:
    (obs, reward, terminated, truncated, info), stats = env.observe(outcome)
    terminated, truncated = jnp.asarray(terminated, bool), jnp.asarray(truncated, bool)
    return TimeStep(
        obs=jax.tree.map(lambda space, x: x.astype(space.dtype), env.spec.obs, obs),
        first=first,
        last=terminated | truncated if env.spec.agents is None else truncated,
        reward=jnp.asarray(reward, jnp.float32),
        terminated=terminated,
        alive=info.get("alive"),
        action_mask=info.get("mask"),
        stats=stats,
        labels={"state": info["state"]} if "state" in info else {},
    )
