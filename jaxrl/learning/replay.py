"""A replay on the device: for each environment, a ring of its latest rows.

Keep it in `AgentState.per_env`. Samples are `Trajectory`s, so the code that learns from a fresh
window learns from a replayed one; one-step transitions are windows of length 1.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl import spaces
from jaxrl.errors import BadInput
from jaxrl.types import PyTree, Spec, TimeStep, TrainState, Trajectory

__all__ = ["Replay"]

# Where a wrapper adds a bonus to the reward, its spec has this constant, and its rows this label
# with the reward alone.
EARNED = "earned"
_FEW_DRAWS = 16  # up to here, comparing with every slot beats a binary search


class Replay(struct.PyTreeNode):
    """The latest `capacity` rows of each of B single-agent environments.

    An observation is stored once, as the next row is its successor. The newest row therefore
    becomes a transition only with the next `add`.
    """

    steps: TimeStep  # [B, capacity]; without stats, and of the labels only EARNED
    action: Array  # [B, capacity]
    extras: PyTree  # [B, capacity]
    head: Array  # [B]; the slot to write next, which holds the oldest row; all equal

    @staticmethod
    def create(spec: Spec, num_envs: int, capacity: int, extras: PyTree = None) -> "Replay":
        """An empty replay. `extras` is an example of what `act` records, if that is to be kept."""
        mask = None
        if spec.action_mask and not isinstance(spec.action, spaces.Box):
            mask = jnp.ones(spec.action.choices, bool)
        row = TimeStep.after(spaces.zeros(spec.obs), 0.0, False, True, action_mask=mask)
        labels = {EARNED: row.reward} if EARNED in spec.constants else {}
        row = row.replace(first=row.last, labels=labels)
        steps, action, extras = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (num_envs, capacity, *x.shape)),
            (row, spaces.zeros(spec.action), extras),
        )
        return Replay(steps, action, extras, jnp.zeros(num_envs, jnp.int32))

    @property
    def capacity(self) -> int:
        return self.steps.last.shape[1]

    def add(self, trajectory: Trajectory) -> "Replay":
        """Overwrites the oldest rows with the T that were acted on. Add every window, in order."""
        length = len(trajectory.action)
        if length > self.capacity:
            raise BadInput(
                f"A replay of {self.capacity} rows cannot take {length} at once. Make it larger."
            )
        slots = (self.head[0] + jnp.arange(length)) % self.capacity

        def write(ring: Array, rows: Array) -> Array:
            rows = rows.swapaxes(0, 1).astype(ring.dtype)
            return jnp.asarray(ring).at[:, slots].set(rows, unique_indices=True)

        labels = {name: trajectory.before.labels[name] for name in self.steps.labels}
        steps, action, extras = jax.tree.map(
            write,
            (self.steps, self.action, self.extras),
            (
                trajectory.before.replace(stats={}, labels=labels),
                trajectory.action,
                None if self.extras is None else trajectory.extras,
            ),
        )
        return Replay(steps, action, extras, (self.head + length) % self.capacity)

    def sample(self, key: Array, count: int, length: int, axis_name: str | None) -> Trajectory:
        """`count` windows from each environment, each starting at a uniformly drawn transition.

        A window that meets its episode's end or the newest row stops there, as at a time limit:
        that row is marked `last`, and repeated. So `valid` selects the real transitions, and none
        if the environment has none yet.

        Args:
            key: The same on all devices. The draws do not depend on how many there are.
            length: The transitions in a window.

        Returns:
            Steps [length + 1, B * count], with their actions and extras, but no memory or episodes.
        """
        draws = self._uniform(key, (count,), axis_name)
        return self._windows(_pick(self._continues(), draws), length)

    def sample_skewed(
        self, key: Array, count: int, length: int, axis_name: str | None
    ) -> Trajectory:
        """As `sample`, but every window is whole, and its last reward is non-zero with probability
        1/2 (Jaderberg et al. 2016). An environment that has only one kind gives that kind."""
        continues = self._continues()
        whole = jnp.stack([jnp.roll(continues, -i, 1) for i in range(length)]).all(0)
        rewarding = jnp.roll(earned(self.steps) != 0, -length, 1)
        coins, draws = self._uniform(key, (2, count), axis_name).swapaxes(0, 1)
        paid, unpaid = (
            _pick(jnp.where(pool.any(1, keepdims=True), pool, whole), draws)
            for pool in (whole & rewarding, whole & ~rewarding)
        )
        return self._windows(jnp.where(coins < 0.5, paid, unpaid), length)

    def filled(self) -> Array:
        """How many rows have been written. An unwritten one is both `last` and `first`."""
        head = self.head[0]
        wrapped = ~(self.steps.last[0, head] & self.steps.first[0, head])
        return jnp.where(wrapped, self.capacity, head)

    def transitions(
        self, key: Array, count: int, axis_name: str | None, length: int = 1
    ) -> Trajectory:
        """As `sample`, in a time that does not grow with the capacity.

        It draws among all written rows, so those that start no transition come too, as not `valid`.
        """
        draw = functools.partial(jax.random.randint, minval=0, maxval=self.filled())
        return self._windows(per_env_draws(draw, key, len(self.head), (count,), axis_name), length)

    def _continues(self, envs: Array | None = None, slots: Array | None = None) -> Array:
        """Whether the next slot holds a row's successor; by default for all [B, capacity]."""
        last, first, newest = self.steps.last, self.steps.first, (self.head[0] - 1) % self.capacity
        if slots is None:
            slots, next_first = jnp.arange(self.capacity), jnp.roll(first, -1, 1)
        else:
            last, next_first = last[envs, slots], first[envs, (slots + 1) % self.capacity]
        # A resumed host environment starts new episodes without ending the old ones.
        return ~(last | next_first) & (slots != newest)

    def _uniform(self, key: Array, shape: tuple[int, ...], axis_name: str | None) -> Array:
        return per_env_draws(jax.random.uniform, key, len(self.head), shape, axis_name)

    def _windows(self, starts: Array, length: int) -> Trajectory:
        """The windows from these [B, count] slots. A start of `capacity` gives an empty one."""
        envs, starts = jnp.arange(len(starts)).repeat(starts.shape[1]), starts.ravel()
        offsets = jnp.arange(length + 1)[:, None]
        continues = self._continues(envs, (starts + offsets) % self.capacity)
        last = (~continues | (starts == self.capacity)).cumsum(0) > 0
        slots = (starts + jnp.minimum(offsets, (~last).sum(0))) % self.capacity
        steps = jax.tree.map(lambda ring: ring[envs, slots], self.steps).replace(last=last)
        action, extras = jax.tree.map(
            lambda ring: ring[envs, slots[:-1]], (self.action, self.extras)
        )
        return Trajectory(steps, action, extras, None, None, jnp.zeros_like(last[1:]), {})


def earned(steps: TimeStep) -> Array:
    """The rewards without any bonus, which would leave none of them zero."""
    return steps.labels.get(EARNED, steps.reward)


def resized(replays: Replay, capacity: int) -> tuple[Replay, bool]:
    """Replays [runs, B, ...] on the host with another capacity, and whether all their rows fit.

    The newest rows are kept.
    """
    heads, steps, old = np.asarray(replays.head)[:, 0], replays.steps, replays.steps.last.shape[2]
    is_blank = [steps.last[n, 0, head] and steps.first[n, 0, head] for n, head in enumerate(heads)]
    written = np.where(is_blank, heads, old)
    counts = np.minimum(written, capacity)

    def moved(rings: Any, blank: bool = False) -> Any:
        new = np.full((*rings.shape[:2], capacity, *rings.shape[3:]), blank, rings.dtype)
        for run, (head, count) in enumerate(zip(heads, counts, strict=True)):
            older = max(count - head, 0)  # the rows at the ring's end
            new[run, :, :older] = rings[run, :, old - older :]
            new[run, :, older:count] = rings[run, :, head - (count - older) : head]
        return new

    flags = {name: getattr(steps, name) for name in ("first", "last", "action_mask")}
    others = steps.replace(**dict.fromkeys(flags)), replays.action, replays.extras
    steps, action, extras = jax.tree.map(moved, others)
    steps = steps.replace(**jax.tree.map(lambda rings: moved(rings, True), flags))
    head: Any = np.broadcast_to((counts % capacity)[:, None], replays.head.shape).astype(np.int32)
    return Replay(steps, action, extras, head), bool((counts == written).all())


def replays_in(state: TrainState) -> list[Replay]:
    return list(filter(is_replay, jax.tree.leaves(state.agent.per_env, is_replay)))


def without_replays(state: TrainState) -> TrainState:
    """The state with None in place of each replay."""
    per_env = state.agent.per_env
    return state.with_per_env(
        jax.tree.map(lambda x: None if is_replay(x) else x, per_env, is_leaf=is_replay)
    )


def with_replays(state: TrainState, later: TrainState) -> TrainState:
    """One run's state `without_replays`, with those of a later state. Both are on the host."""

    def filled(whole: PyTree, own: PyTree) -> PyTree:
        if own is not None or state.updates == later.updates:
            return whole if own is None else own
        last = whole.steps.last.copy()
        last[:, whole.head[0] - 1] = True  # the next row will not be the newest one's successor
        return whole.replace(steps=whole.steps.replace(last=last))

    both = later.agent.per_env, state.agent.per_env
    return state.with_per_env(jax.tree.map(filled, *both, is_leaf=is_replay))


def is_replay(node: PyTree) -> bool:
    return isinstance(node, Replay)


def per_env_draws(
    draw: Callable[..., Array], key: Array, envs: int, shape: tuple[int, ...], axis_name: str | None
) -> Array:
    """[envs, *shape], from each environment's global index."""
    device = 0 if axis_name is None else jax.lax.axis_index(axis_name)
    indices = device * envs + jnp.arange(envs)
    return jax.vmap(lambda index: draw(jax.random.fold_in(key, index), shape))(indices)


def _pick(pool: Array, draws: Array) -> Array:
    """The slots of `pool` [B, capacity] that uniform `draws` [B, count] pick; capacity if none."""
    ranks = pool.cumsum(1)
    method = "compare_all" if draws.shape[1] <= _FEW_DRAWS else "scan"
    search = functools.partial(jnp.searchsorted, side="right", method=method)
    return jax.vmap(search)(ranks, (draws * ranks[:, -1:]).astype(jnp.int32))
