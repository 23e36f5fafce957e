"""Collects the next rollout on a thread, while the caller learns from the previous one.

The acting parameters lag by one update, so neither side needs the other's result. The run therefore
gives the same results as if the two took turns.
"""

from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.callbacks import run_raising_host_errors
from jaxrl.training.loop import Collected, acting_weights
from jaxrl.types import AgentState, PyTree, TrainState


class OverlappedCollector:
    """The acting and learning halves of an iteration, compiled separately.

    The result of `collect(state)` is passed to `learn(state, collected, *others)`, whose first
    result is the next state. An environment outside JAX does not use the run's progress, so
    `collect` is not given it.
    """

    def __init__(
        self,
        collect: Callable[..., Collected],
        learn: Callable[..., Any],
        state: TrainState,
        others: tuple[Any, ...],
        options: dict[str, Any],
    ) -> None:
        def in_place(per_env: PyTree, state: TrainState, *rest: Any) -> Any:
            return learn(state.with_per_env(per_env), *rest)

        traced = jax.jit(collect).trace(_for_acting(state))
        arguments = state.agent.per_env, state.with_per_env(None), traced.out_info, *others
        self.collecting = traced.lower().compile(options)
        self.learning = jax.jit(in_place, donate_argnums=0).lower(*arguments).compile(options)
        self.next: Future[Collected] | None = None

    def run(
        self, state: TrainState, others: Callable[[int, Any], Any], count: int, goes_on: bool
    ) -> Generator[Any, None, None]:
        """Yields the results of `count` iterations.

        `others(index, previous results)` supplies the remaining arguments of `learn`. The simulator
        stops stepping once this generator is closed. With `goes_on`, it has by then collected one
        rollout ahead.
        """
        # The caller may keep the state that it passed, so only a copy of its replay buffer is
        # overwritten.
        state, results = state.with_per_env(jax.tree.map(jnp.array, state.agent.per_env)), None
        with ThreadPoolExecutor(1) as thread:
            for index in range(count):
                ready, self.next = self.next, None
                collected = ready.result() if ready else self._collect(state)
                if goes_on or index + 1 < count:
                    weights, updates = acting_weights(state.agent), np.asarray(state.updates) + 1
                    following = state.replace(actors=collected[0], acting=weights, updates=updates)
                    self.next = thread.submit(self._collect, following)
                rest = state.with_per_env(None), collected, *others(index, results)
                results = jax.block_until_ready(self.learning(state.agent.per_env, *rest))
                state = results[0]
                yield results

    def _collect(self, state: TrainState) -> Collected:
        return run_raising_host_errors(self.collecting, _for_acting(state))


def _for_acting(state: TrainState) -> TrainState:
    return state.replace(agent=AgentState(state.agent.spec, None))
