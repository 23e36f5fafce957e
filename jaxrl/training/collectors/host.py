"""Host environments: a pool that steps outside JAX, is batched already, and resets itself.

A pool cannot be traced, vmapped, saved or turned back, and programs are compiled for one pool.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl import spaces
from jaxrl.callbacks import surfaced
from jaxrl.errors import BadInput
from jaxrl.settings import opaque
from jaxrl.training import keys, rollout
from jaxrl.training.collectors.base import Carry, Collector, Function, Update
from jaxrl.training.rollout import Play
from jaxrl.tuning import rollouts
from jaxrl.types import (
    Actors,
    Agent,
    AgentState,
    Env,
    PyTree,
    Spec,
    TimeStep,
    TrainState,
    Trajectory,
)


class HostCollector(Collector):
    """Calls the pool from within the compiled update."""

    max_runs = 1
    compiles_early = False
    evaluates_slowly = True
    waits_for_host = True

    _opened: Actors | None = None

    def collect(
        self,
        agent: Agent,
        state: AgentState,
        actors: Actors,
        key: Array,
        progress: ArrayLike,
        device: ArrayLike = 0,
    ) -> tuple[Actors, Trajectory]:
        length, count = agent.batch_shape(self.env.spec)[0], len(actors.timestep.last)
        draws = rollout.draws(agent, self.env, key, device * count + jnp.arange(count), length)

        def step(carry: tuple[Play, PyTree], draw: dict[str, Any]) -> tuple[Any, Any]:
            play, memory = carry
            action, memory, extras = rollout.act(agent, state, memory, play[1], draw["act"], False)
            stepped = self.step(play, action, draw["step"], progress)
            return (stepped, memory), (play[1], action, extras)

        start = (actors.env_state, actors.timestep), actors.memory
        end, rows = rollouts.scan_stepwise(step, start, draws, length, count)
        return rollout.window(actors, *end, *rows)

    def reset(self, keys: Array, progress: ArrayLike) -> Play:
        return self.env.reset(keys, progress)

    def step(self, play: Play, actions: Array, keys: Array, progress: ArrayLike) -> Play:
        return self.env.step(play[0], actions, keys, progress)

    def likeness(self) -> Env:
        return Likeness(getattr(self.env, "blank_stats", {}), self.env.spec)

    def initial(self, agent: Agent, key: Array) -> None:
        return None

    def saved(self, state: TrainState) -> TrainState:
        return state.replace(actors=None)

    def open(self, agent: Agent, key: Array, processes: int = 1) -> None:
        if self._opened is None:
            count = agent.batch_shape(self.env.spec)[1] // processes
            first = jax.process_index() % processes * count
            self._opened = self.start(agent, key, first + jnp.arange(count))

    def live(self, state: TrainState, leading_axes: int = 0) -> TrainState:
        return state.replace(actors=jax.tree.map(lambda x: x[(None,) * leading_axes], self._opened))

    def close(self) -> None:
        opened, self._opened = self._opened, None
        for state in _pool_states(opened):
            state.close()

    def surfacing(self, program: Function) -> Function:
        return functools.partial(surfaced, program)

    def repeat(
        self, update: Update, state: TrainState, totals: Any, span: Array
    ) -> tuple[TrainState, Any, Trajectory]:
        """It stops at a fault, with the agent's last good state and the offending window.

        A replay is not turned back, since that would copy it at every update.
        """

        def step(carry: tuple[Array, TrainState, Any, Trajectory]) -> tuple[Any, ...]:
            index, state, totals, _ = carry
            new, totals, window = update(index, state, totals)
            both = (self.saved(each).with_per_env(None) for each in (state, new))
            kept = optax.tree.where(totals.fault > 0, *both).with_per_env(new.agent.per_env)
            return index + 1, kept.replace(actors=new.actors), totals, window

        def goes_on(carry: tuple[Array, TrainState, Any, Trajectory]) -> Array:
            index, _, totals, _ = carry
            return (index < span[1]) & (totals.fault == 0)

        shapes = jax.eval_shape(update, span[0], state, totals)[2]
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        return jax.lax.while_loop(goes_on, step, (span[0], state, totals, blank))[1:]

    def last_good(
        self, start: TrainState, stopped: TrainState, replay: Callable[[], TrainState]
    ) -> TrainState:
        return stopped.with_per_env(start.agent.per_env)

    def last_window(self, kept: PyTree, replay: Callable[[], Trajectory]) -> Trajectory:
        return kept

    def jit(self, function: Function, static_argnums: tuple[int, ...]) -> Function:
        """It stays in Python, which keeps the pool out of compiled code.

        So nothing compiles again for the next evaluation's pool, and no cache keeps this one alive.
        """

        def with_arrays_on_the_device(*arguments: Any) -> Any:
            return function(
                *(x if i in static_argnums else jax.device_put(x) for i, x in enumerate(arguments))
            )

        return with_arrays_on_the_device

    def precompiled(self, function: Function, *arguments: Any) -> Function:
        return function

    def loop(self, goes_on: Function, step: Callable[[Carry], Carry], start: Carry) -> Carry:
        carry = start
        while goes_on(carry):
            carry = step(carry)
        return carry

    def in_rounds(
        self, agent: Agent, play: Function, key: Array, episodes: int
    ) -> dict[str, Array]:
        """Of a scarce environment, it has no more copies open than training has."""
        count = agent.batch_shape(self.env.spec)[1]
        if episodes <= count or not getattr(self.env, "is_scarce", False):
            return super().in_rounds(agent, play, key, episodes)
        rounds = []
        for index in range(-(-episodes // count)):
            games = play(jax.random.fold_in(keys.from_user(key), index), count)
            rounds.append(games.figures)
            for state in _pool_states(games.play):
                state.retire()
        return jax.tree.map(lambda *each: jnp.concatenate(each)[:episodes], *rounds)

    def reported(self, figures: dict[str, Array]) -> dict[str, Array]:
        """An environment in plain Python has a success of NaN until it first tells of one."""
        figures = super().reported(figures)
        if "success" not in figures or jnp.isnan(figures["success"]).all():
            return {name: x for name, x in figures.items() if name != "success"}
        return figures | {"success": jnp.nan_to_num(figures["success"])}

    def free_devices(self, limit: int | None) -> None:
        """The pool needs a CPU's cores itself."""
        return None

    def choose_devices(self, wanted: int | None, runs: int) -> tuple[int, bool]:
        processes = jax.process_count()
        if wanted is not None and wanted != processes:
            raise BadInput(
                f"A host environment takes one device per process, but devices is {wanted}. "
                "Scale it with more processes."
            )
        return processes, processes > 1


def _pool_states(tree: PyTree) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: hasattr(node, "pool"))
    return [node for node in nodes if hasattr(node, "pool")]


class Likeness(Env):
    """Has a host environment's shapes and stats, as one JAX environment."""

    stats: dict[str, Array]
    described: Spec = opaque()

    @property
    def spec(self) -> Spec:
        return self.described

    def reset(self, key: Array, progress: ArrayLike) -> Play:
        spec: Any = self.spec
        team = () if spec.agents is None else (spec.agents,)
        return (), TimeStep.start(
            spaces.zeros(spec.obs, *team),
            agents=spec.agents,
            alive=jnp.ones(team, bool) if team else None,
            action_mask=jnp.ones((*team, spec.action.choices), bool) if spec.action_mask else None,
            stats=self.stats,
            labels={} if spec.state is None else {"state": spaces.zeros(spec.state)},
        )

    def step(self, state: PyTree, action: Array, key: Array, progress: ArrayLike) -> Play:
        return self.reset(key, progress)
