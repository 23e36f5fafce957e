"""A replay buffer on the device, with a ring buffer of recent time steps for each environment.

Keep it in `AgentState.per_env`. It returns sequences as `Trajectory`s, so the code that learns from
a fresh rollout can also learn from a replayed one. One-step transitions are sequences of length 1.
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

# A wrapper that adds a bonus to the reward puts this name in the spec's constants, and stores the
# reward without the bonus under this label.
EARNED = "earned"
_FEW_DRAWS = 16  # up to this many draws, comparing with every slot beats a binary search


class Replay(struct.PyTreeNode):
    """A replay buffer with the latest `capacity` time steps of B single-agent environments.

    Each observation is stored once, because the next slot holds its successor. The newest time step
    therefore becomes a transition only with the next `add`.
    """

    steps: TimeStep  # [B, capacity]; without stats, and of the labels only EARNED
    action: Array  # [B, capacity]
    extras: PyTree  # [B, capacity]
    head: Array  # [B], all equal; the slot to write next, which holds the oldest time step

    @staticmethod
    def create(spec: Spec, num_envs: int, capacity: int, extras: PyTree = None) -> "Replay":
        """Creates an empty buffer. To store what `act` records, pass an example as `extras`."""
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
        """Stores a rollout's first T time steps, overwriting the oldest ones.

        Add every rollout, in order.
        """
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
        """Samples `count` sequences per environment, each from a uniformly drawn transition.

        A sequence that reaches the end of its episode or the newest time step stops there, as at a
        time limit: that time step is marked `last` and repeated. `valid` therefore selects the real
        transitions. It selects nothing for an environment that has no transitions yet.

        Args:
            key: The same on all devices. The draws do not depend on the number of devices.
            length: The number of transitions in a sequence.

        Returns:
            Steps [length + 1, B * count], with their actions and extras, but no memory or episodes.
        """
        draws = self._uniform(key, (count,), axis_name)
        return self._windows(_pick(self._continues(), draws), length)

    def sample_skewed(
        self, key: Array, count: int, length: int, axis_name: str | None
    ) -> Trajectory:
        """Samples like `sample`, but favours sequences that end in a reward.

        Every sequence has its full length, and its last reward is non-zero with probability 1/2
        (Jaderberg et al. 2016). An environment that has only one kind of sequence gives that kind.
        """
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
        """Returns the number of written slots. An unwritten one has both `last` and `first` set."""
        head = self.head[0]
        wrapped = ~(self.steps.last[0, head] & self.steps.first[0, head])
        return jnp.where(wrapped, self.capacity, head)

    def transitions(
        self, key: Array, count: int, axis_name: str | None, length: int = 1
    ) -> Trajectory:
        """Samples like `sample`, in a time that does not grow with the capacity.

        It draws from all written slots. Those that start no transition are returned too, and are
        not `valid`.
        """
        draw = functools.partial(jax.random.randint, minval=0, maxval=self.filled())
        return self._windows(per_env_draws(draw, key, len(self.head), (count,), axis_name), length)

    def _continues(self, envs: Array | None = None, slots: Array | None = None) -> Array:
        """Whether the next slot holds each time step's successor; by default for [B, capacity]."""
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
        """Reads sequences from [B, count] start slots. A start of `capacity` gives an empty one."""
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
    """Returns the rewards without any bonus. With a bonus, no reward would be zero."""
    return steps.labels.get(EARNED, steps.reward)


def resized(replays: Replay, capacity: int) -> tuple[Replay, bool]:
    """Copies [runs, B, ...] replay buffers to a new capacity, on the host.

    It keeps the newest time steps, and also returns whether all of them fitted.
    """
    heads, steps, old = np.asarray(replays.head)[:, 0], replays.steps, replays.steps.last.shape[2]
    is_blank = [steps.last[n, 0, head] and steps.first[n, 0, head] for n, head in enumerate(heads)]
    written = np.where(is_blank, heads, old)
    counts = np.minimum(written, capacity)

    def moved(rings: Any, blank: bool = False) -> Any:
        new = np.full((*rings.shape[:2], capacity, *rings.shape[3:]), blank, rings.dtype)
        for run, (head, count) in enumerate(zip(heads, counts, strict=True)):
            older = max(count - head, 0)  # the time steps at the end of the ring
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
    """Returns the state with None in place of each replay buffer."""
    per_env = state.agent.per_env
    return state.with_per_env(
        jax.tree.map(lambda x: None if is_replay(x) else x, per_env, is_leaf=is_replay)
    )


def with_replays(state: TrainState, later: TrainState) -> TrainState:
    """Fills one run's state from `without_replays` with the replay buffers of a later state.

    Both states are on the host.
    """

    def filled(whole: PyTree, own: PyTree) -> PyTree:
        if own is not None or state.updates == later.updates:
            return whole if own is None else own
        last = whole.steps.last.copy()
        last[:, whole.head[0] - 1] = True  # the next time step will not follow on from the newest
        return whole.replace(steps=whole.steps.replace(last=last))

    both = later.agent.per_env, state.agent.per_env
    return state.with_per_env(jax.tree.map(filled, *both, is_leaf=is_replay))


def is_replay(node: PyTree) -> bool:
    return isinstance(node, Replay)


def per_env_draws(
    draw: Callable[..., Array], key: Array, envs: int, shape: tuple[int, ...], axis_name: str | None
) -> Array:
    """Draws [envs, *shape] values, with a key made from each environment's global index."""
    device = 0 if axis_name is None else jax.lax.axis_index(axis_name)
    indices = device * envs + jnp.arange(envs)
    return jax.vmap(lambda index: draw(jax.random.fold_in(key, index), shape))(indices)


def _pick(pool: Array, draws: Array) -> Array:
    """Picks slots of `pool` [B, capacity] by uniform `draws` [B, count].

    An environment whose pool is empty gives `capacity`.
    """
    ranks = pool.cumsum(1)
    method = "compare_all" if draws.shape[1] <= _FEW_DRAWS else "scan"
    search = functools.partial(jnp.searchsorted, side="right", method=method)
    return jax.vmap(search)(ranks, (draws * ranks[:, -1:]).astype(jnp.int32))
