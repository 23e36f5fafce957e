"""Collecting the next window on a thread, while the caller learns from the last.

With a lag of one update, neither needs the other's result. So the run is as if they took turns.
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
    """The two halves of an iteration, each compiled by itself.

    `collect(state)` gives what `learn(state, collected, *others)` takes, whose first result is the
    next state. A host environment has no use for the run's progress, so `collect` gets none.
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
        """Yields the results of `count` iterations, given `others(index, previous results)`.

        The simulator rests once this is closed. If the run `goes_on`, it is then a window ahead.
        """
        # The caller may keep the state that it gave, so only a copy of its replay is overwritten.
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
