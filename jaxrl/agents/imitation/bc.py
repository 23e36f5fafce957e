"""Behaviour cloning (Pomerleau 1991): supervised learning of a dataset's actions."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl import spaces
from jaxrl.agents.actor_critic import privileged_entries
from jaxrl.agents.imitation.dataset import Dataset, Rows
from jaxrl.agents.imitation.student import Lesson, Student
from jaxrl.errors import BadInput
from jaxrl.learning.replay import per_env_draws
from jaxrl.learning.scaling import updates_scales
from jaxrl.settings import inherited, opaque
from jaxrl.types import AgentState, Metrics, Spec, TimeStep, Trajectory


class BC(Student):
    """Behaviour cloning: learns the actions of a dataset, and plays only to report its return.

    `dataset` is a .npz file, or a dict like that from `Policy.rollout`. A run takes it from the
    setting of that name.
    """

    epochs: int = inherited(Student, "epochs", 1)
    minibatches: int = inherited(Student, "minibatches", 8)
    dataset: Any = opaque(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.dataset, str | os.PathLike | Mapping):
            object.__setattr__(self, "dataset", Dataset(self.dataset))

    def check(self, spec: Spec, devices: int = 1) -> None:
        super().check(spec, devices)
        if not isinstance(self.dataset, Dataset):
            raise BadInput("bc needs a dataset. Give --dataset FILE.npz, or dataset= in Python.")
        if self._rows(spec).first is None and jax.tree.leaves(self.initial_memory(spec)):
            raise BadInput(
                "An agent with memory must know where episodes start. Add the array first to "
                f"{self.dataset.name}, true on each episode's first row."
            )

    def init(self, spec: Spec, key: Array) -> AgentState:
        """With memory, each of `num_envs` readers keeps its place in the dataset."""
        state, memory = super().init(spec, key), self.initial_memory(spec)
        if not jax.tree.leaves(memory):
            return state
        reader = {"row": jnp.int32(-1), "memory": memory}
        return state.replace(per_env=jax.vmap(lambda: reader, axis_size=self.num_envs)())

    def learn(
        self,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        """A window of the dataset takes the place of the one that was played."""
        spec, rows, (length, count) = state.spec, self._rows(state.spec), trajectory.valid.shape
        draw_key, fit_key = jax.random.split(key)
        if state.per_env is None:
            starts, start_memory = np.arange(len(rows.action)), trajectory.start_memory
        else:
            assert rows.first is not None
            starts, start_memory = (
                np.union1d(0, np.flatnonzero(rows.first)),
                state.per_env["memory"],
            )

        def draw(key: Array, shape: tuple[int, ...]) -> Array:
            return jax.random.randint(key, shape, 0, len(starts))

        places = per_env_draws(draw, draw_key, count, (length + 1,), axis_name).T
        first = no = jnp.zeros(places.shape, bool)
        if state.per_env is not None:
            places, first = _read_on(state.per_env["row"], starts, len(rows.action), places)
            state = state.replace(per_env=state.per_env | {"row": places[-2]})
        obs, action, mask, _ = jax.tree.map(lambda x: jnp.asarray(x)[places], rows)
        for name in privileged_entries(self, spec):
            obs[name] = spaces.zeros(spec.obs[name], *places.shape)
        steps = TimeStep(obs, first, no, jnp.zeros(places.shape), no, action_mask=mask)
        window = trajectory.replace(steps=steps, action=action[:-1], start_memory=start_memory)
        return self._clone(state, window, fit_key, progress, axis_name)

    @updates_scales
    def _clone(
        self,
        state: AgentState,
        window: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        start, params = window.start_memory, state.shared["model"].params
        if state.per_env is not None:
            memory = self.unroll(state.spec, params, start, window.before)[0]
            state = state.replace(per_env=state.per_env | {"memory": memory})
        lesson = Lesson(window.before, window.action, jax.tree.map(lambda x: x[None], start))
        return self.fitted(state, lesson, key, progress, axis_name)

    def _rows(self, spec: Spec) -> Rows:
        return self.dataset.rows(spec, privileged_entries(self, spec))


def _read_on(row: Array, starts: np.ndarray, size: int, draws: Array) -> tuple[Array, Array]:
    """The [T, B] rows that follow [B] others, and which of them start an episode.

    Where an episode ends, and at row -1, a reader goes on with the episode that is drawn.
    """
    is_over = jnp.asarray(np.isin(np.arange(size + 1), [*starts, size]))

    def step(row: Array, draw: Array) -> tuple[Array, tuple[Array, Array]]:
        first = is_over.at[row + 1].get(mode="fill", fill_value=True)
        row = jnp.where(first, jnp.asarray(starts, jnp.int32)[draw], row + 1)
        return row, (row, first)

    return jax.lax.scan(step, row, draws)[1]
