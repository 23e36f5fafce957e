"""Dataset aggregation (Ross, Gordon and Bagnell 2011, arXiv:1011.0686)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl import spaces
from jaxrl.agents.imitation.student import Lesson, Student
from jaxrl.agents.imitation.teachers import MEMORY, labeller
from jaxrl.learning.replay import per_env_draws
from jaxrl.learning.scaling import updates_scales
from jaxrl.settings import opaque, static
from jaxrl.types import AgentState, Metrics, Spec, TimeStep, Trajectory


class DAgger(Student):
    """Imitation: the student plays, and learns what a teacher would have done in its place.

    `teacher` is a `jaxrl.Policy`, or a function from one observation to an action. A run takes it
    from the setting of that name.
    """

    kept_windows: int = static(64, "The number of recent rollouts kept for replay.", low=1)
    revisits: int = static(
        1, "The number of earlier rollouts replayed in each update.", low=0, high=1000
    )
    teacher: Any = opaque(None)

    def check(self, spec: Spec, devices: int = 1) -> None:
        super().check(spec, devices)
        labeller(self.teacher, spec)

    def init(self, spec: Spec, key: Array) -> AgentState:
        """Its shapes do not depend on the teacher, so a trained student loads without one."""
        mask = jnp.ones(sum(spaces.sizes_of(spec.action)), bool) if spec.action_mask else None
        row = TimeStep.after(spaces.zeros(spec.obs), 0.0, False, True, action_mask=mask)
        shape = self.num_envs, self.kept_windows
        steps, actions = _tiled((row, jnp.zeros(spec.action.shape)), *shape, self.rollout_length)
        per_env = {
            "kept": Lesson(steps, actions, _tiled(self.initial_memory(spec), *shape, 1)),
            "count": jnp.zeros(self.num_envs, jnp.int32),  # of the windows so far; all equal
            "teacher_memory": jnp.zeros((self.num_envs, MEMORY)),
        }
        return super().init(spec, key).replace(per_env=per_env)

    @updates_scales
    def learn(
        self,
        state: AgentState,
        trajectory: Trajectory,
        key: Array,
        progress: ArrayLike,
        axis_name: str | None,
    ) -> tuple[AgentState, Metrics]:
        kept, count = state.per_env["kept"], state.per_env["count"]
        steps = trajectory.before.replace(stats={}, labels={})
        actions, memory = labeller(self.teacher, state.spec)(steps, state.per_env["teacher_memory"])
        new = Lesson(steps, actions, jax.tree.map(lambda x: x[None], trajectory.start_memory))
        slot, filled = count[0] % self.kept_windows, jnp.minimum(count[0] + 1, self.kept_windows)
        kept = jax.tree.map(
            lambda ring, x: jnp.asarray(ring).at[:, slot].set(x.swapaxes(0, 1)), kept, new
        )

        draw_key, fit_key = jax.random.split(key)
        draws = per_env_draws(jax.random.uniform, draw_key, len(count), (self.revisits,), axis_name)
        slots = jnp.pad((draws * filled).astype(jnp.int32), ((0, 0), (1, 0)), constant_values=slot)
        envs = jnp.arange(len(count)).repeat(1 + self.revisits)
        lesson = jax.tree.map(lambda ring: ring[envs, slots.ravel()].swapaxes(0, 1), kept)
        state = state.replace(per_env={"kept": kept, "count": count + 1, "teacher_memory": memory})
        return self.fitted(state, lesson, fit_key, progress, axis_name)


def _tiled(tree: Any, *leading: int) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (*leading, *x.shape)), tree)
