"""The tests that every agent must pass."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar, NoReturn
from unittest import SkipTest, mock

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents import PQN
from jaxrl.agents.actor_critic import PolicyLearner
from jaxrl.learning.fit import weights_of
from jaxrl.learning.replay import replays_in
from jaxrl.testing import effects, saved
from jaxrl.testing.case import Case, as_arrays, is_equal, is_refused
from jaxrl.testing.probe import PASS_MARK, probe_scores
from jaxrl.testing.units import REWARD_FACTORS, InOtherUnits
from jaxrl.training import FAULTS, iterate
from jaxrl.training.loop import acting_state
from jaxrl.tuning import plain
from jaxrl.tuning.choice import default_for, using
from jaxrl.types import Agent, AgentState, Env, PyTree, TrainState, Trajectory

_CLOSE: dict[str, Any] = {"rtol": 1e-3, "atol": 2e-5}
_OF_A_STEP = 0.02  # two runs' parameters may differ by this fraction of how far they moved
_ADVICE = "Put a value that has an effect in `changes`, or name the setting in `tested_elsewhere`."


class Contract:
    """A test suite for an agent. Subclass it with a name that starts with Test, and run pytest.

    Attributes:
        agent: The agent to test. A small one compiles faster.
        env: A JAX environment whose episodes end within two rollouts. The default is a short task
            that the agent accepts.
        changes: The tests change each setting to check that it has an effect. Give a value here for
            any setting whose automatically chosen value is invalid or has no effect.
        tested_elsewhere: The names of settings that have no effect with this agent and environment,
            and so are not checked.
        learner: An agent to use in the learning test in place of `agent`, if `agent` is too small
            or too slow to learn its one-step tasks.
        learning_steps: The maximum number of steps that the learning test may take.
        ignores_units: Whether to also check that the results stay the same when rewards,
            observations and actions are given in other units.
    """

    agent: ClassVar[Agent] = None  # type: ignore[assignment]
    env: ClassVar[Env | None] = None
    changes: ClassVar[Mapping[str, Any]] = {}
    tested_elsewhere: ClassVar[Collection[str]] = ()
    learner: ClassVar[Agent | None] = None
    learning_steps: ClassVar[int] = 100_000
    ignores_units: ClassVar[bool] = False

    def replayed_memory(self, state: AgentState, window: Trajectory) -> PyTree:
        """Returns the agent's memory after it is unrolled over the rollout, as `learn` does it.

        The unroll starts from `window.start_memory` and runs over `window.before`.
        """
        if not isinstance(self.agent, PolicyLearner | PQN):
            _cannot_run("The agent has memory. Override replayed_memory to have it checked.")
        unroll = jax.jit(self.agent.unroll, static_argnums=0)
        params, steps = state.shared["model"].params, window.before
        rows = (steps.obs, steps.first) if isinstance(self.agent, PQN) else (steps,)
        return unroll(state.spec, params, window.start_memory, *rows)[0]

    def scrambled(self, window: Trajectory) -> Trajectory:
        """Returns the rollout with different actions and extras on its reset steps."""

        def scramble(x: Any) -> Any:
            valid = window.valid.reshape(window.valid.shape + (1,) * (x.ndim - 2))
            return jnp.where(valid, x, jnp.roll(x, (1, 1), (0, 1)))

        action, extras = jax.jit(lambda: jax.tree.map(scramble, (window.action, window.extras)))()
        return window.replace(action=action, extras=extras)

    @classmethod
    @functools.cache
    def case(cls) -> Case:
        return Case(cls.agent, cls.env)

    def test_updates_stay_finite_and_keep_the_shapes(self) -> None:
        for before, _, metrics, after in self.case().updates:
            assert not metrics["fault"], f"The {FAULTS[metrics['fault']]} is not finite."
            chex.assert_tree_all_finite(after.agent)
            with _explained("`learn` must return a state like the one that it was given."):
                chex.assert_trees_all_equal_shapes_and_dtypes(before, after)
            with _explained("Every metric must be a scalar."):
                chex.assert_tree_shape(metrics, ())

    def test_it_learns_the_best_action(self) -> None:
        scores = probe_scores(self.learner or self.agent, self.case().env, self.learning_steps)
        assert all(score >= PASS_MARK for score in scores), (
            f"After {self.learning_steps} steps the agent scores {scores[0]:.2f} and "
            f"{scores[1]:.2f} on two one-step tasks, but needs {PASS_MARK} on both. The best is 1, "
            "and ignoring the observation gives at most 0.5. Check the sign and the gradient of "
            "the loss. If the agent is only slow, raise `learning_steps` or give a `learner`."
        )

    def test_every_float_setting_changes_the_result(self) -> None:
        settings = effects.checked_settings(self.case(), self.changes, self.tested_elsewhere)
        idle = effects.idle_floats(self.case(), settings, self.changes)
        assert not idle, f"No value tried for {', '.join(idle)} changes the state. {_ADVICE}"

    def test_every_other_setting_changes_the_program(self) -> None:
        settings = effects.checked_settings(self.case(), self.changes, self.tested_elsewhere)
        idle = effects.idle_statics(self.case(), settings, self.changes)
        assert not idle, f"Changing {', '.join(idle)} leaves the program unchanged. {_ADVICE}"

    def test_vmapped_runs_equal_the_runs_alone(self) -> None:
        """Checks `vmap` and this machine's optimisations together, and says which one failed."""
        case = self.case()
        other = jax.tree.map(lambda x: 0.9 * x, case.agent)
        agents = [case.agent, case.agent if is_refused(other, case.env) else other]
        alone = [case.alone(agent, seed) for seed, agent in enumerate(agents)]
        assert not is_equal(*(run[0].before.agent for run in alone)), "`init` ignores its key."

        def compare() -> None:
            for found, run in zip(case.vmapped(agents, [0, 1]), alone, strict=True):
                with _explained("A run under vmap differs from the same run alone."):
                    _assert_same_run(found, run[-1].after, run[0].before)

        _blaming_the_tricks(compare, jax.default_backend())

    def test_devices_under_shard_map_agree_with_one(self) -> None:
        """Also checks the optimisations for a GPU, which does not need a second device."""
        case = self.case()
        count = case.agent.batch_shape(case.env.spec)[1]
        devices = max(n for n in (1, 2, 3, 4) if n <= jax.local_device_count() and count % n == 0)

        def compare() -> None:
            first, *others = case.sharded(devices)
            with _explained("The devices' `shared` states drift apart. Reduce over axis_name."):
                for other in others:
                    chex.assert_trees_all_equal(first.agent.shared, other.agent.shared)
            with _explained(
                f"{devices} devices learn something else than one. Average gradients and "
                "statistics over axis_name, and give `fit` the mask as `valid`."
            ):
                _assert_same_run(first, case.updates[-1].after, case.updates[0].before)

        _blaming_the_tricks(compare, "gpu")
        if devices == 1:
            _cannot_run(
                "Several devices were not checked. Set JAX_NUM_CPU_DEVICES=4 in the environment, "
                "and make num_envs a multiple of 4."
            )

    def test_resuming_from_a_checkpoint_is_exact(self) -> None:
        case = self.case()
        restored = saved.through_checkpoint(case, case.updates[0].after)
        with _explained("A resumed run differs. All that changes must be an array of the state."):
            resumed = case.alone(case.agent, state=restored)[-1].after
            chex.assert_trees_all_equal(resumed, case.updates[-1].after)

    def test_learning_replays_the_memory_of_acting(self) -> None:
        updates = self.case().updates
        if not jax.tree.leaves(updates[0].window.start_memory):
            raise SkipTest("The agent has no memory.")
        for before, window, _, _ in (updates[0], updates[-1]):
            replayed = self.replayed_memory(acting_state(before), window)
            with _explained("Learning and acting differ in memory. Clear it on `first` steps."):
                chex.assert_trees_all_close(replayed, window.end_memory, **_CLOSE)

    def test_learning_keeps_each_environments_rows_together(self) -> None:
        """Reordering the environments changes the update only if their time steps get mixed up."""
        case = self.case()
        before, window, _, _ = case.updates[-1]
        if not jax.tree.leaves(window.start_memory) or replays_in(before):
            raise SkipTest("The agent has no memory, or samples from a replay buffer.")

        @jax.jit
        def learned(shift: int) -> PyTree:
            def rolled(tree: PyTree, axis: int) -> PyTree:
                return jax.tree.map(lambda x: jnp.roll(x, shift, axis), tree)

            memories = {x: rolled(getattr(window, x), 0) for x in ("start_memory", "end_memory")}
            other = rolled(window.replace(**dict.fromkeys(memories)), 1).replace(**memories)
            state = before.agent.replace(per_env=rolled(before.agent.per_env, 0))
            return weights_of(
                case.agent.learn(state, other, jax.random.key(0), 0.5, None)[0].shared
            )

        with _explained(
            "Learning mixes the rows of several environments, though the agent has memory. Unroll "
            "each from its own start_memory, and shuffle whole environments, never single steps."
        ):
            _assert_same_change(learned(1), learned(0), weights_of(before.agent.shared))

    def test_idle_rows_teach_nothing(self) -> None:
        case = self.case()
        for before, window, _, _ in reversed(case.updates):
            if not is_equal((other := self.scrambled(window)).action, window.action):
                learn = jax.jit(lambda s, w: case.agent.learn(s, w, jax.random.key(0), 0.5, None))
                results = [learn(before.agent, each)[0].shared for each in (window, other)]
                with _explained("An action after an episode's end is learned from. Use `valid`."):
                    return chex.assert_trees_all_close(*results, rtol=1e-6, atol=1e-7)
        _cannot_run("Too few episodes ended to check reset steps. Give an env with shorter ones.")

    def test_units_do_not_matter(self) -> None:
        if not self.ignores_units:
            raise SkipTest("Set ignores_units = True to have this checked.")
        case = self.case()
        start, end = (
            weights_of(x.agent.shared) for x in (case.updates[0].before, case.updates[-1].after)
        )
        # An agent may reject rescaled observations if it is built for a particular kind of input.
        moves = not is_refused(case.agent, InOtherUnits(case.env))
        for factor in REWARD_FACTORS:
            env = InOtherUnits(case.env, np.float32(factor), moves)  # type: ignore[arg-type]
            updates = case.alone(case.agent, env=env)
            for found, expected in zip(updates, case.updates, strict=True):
                with _explained(
                    "In other units the agent acts otherwise. Normalise with running statistics."
                ):
                    actions = env.original(found.window.action), expected.window.action
                    chex.assert_trees_all_close(*actions, rtol=1e-2, atol=1e-2)
                with _explained("Reported returns must stay in the environment's own units."):
                    returns = (each.metrics["episode_return"] for each in (found, expected))
                    np.testing.assert_allclose(next(returns) / factor, next(returns), 1e-2, 1e-4)
            with _explained(
                f"In other units, and with rewards x {factor:g}, the agent learns differently."
            ):
                _assert_same_change(weights_of(updates[-1].after.agent.shared), end, start)

    def test_the_update_lowers_for_accelerators(self) -> None:
        case = self.case()
        arguments = as_arrays(case.agent), case.env, case.updates[0].before, np.float32(0)
        for backend, platform in (("gpu", "cuda"), ("tpu", "tpu")):
            # Branches are chosen while tracing. The unused option keeps `jit` from reusing any
            # trace that saw the true backend.
            tuning = default_for(backend).replace(options=(("backend", backend),))
            with using(tuning), mock.patch("jax.default_backend", return_value=backend):
                jax.export.export(jax.jit(lambda *x: iterate(*x)), platforms=[platform])(*arguments)

    def test_the_exported_policy_acts_as_the_trained_one(self) -> None:
        results = saved.acts_and_exported_acts(self.case(), self.case().updates[-1].after)
        with _explained("The export acts otherwise. A greedy `act` may use no noise or reward."):
            chex.assert_trees_all_close(*results, **_CLOSE)


def _assert_same_run(found: TrainState, expected: TrainState, start: TrainState) -> None:
    """Compares two runs up to rounding, and also compares the changes in their parameters.

    The second comparison catches a wrong update, however small the update is.
    """
    chex.assert_trees_all_close(found, expected, **_CLOSE)
    _assert_same_change(found.agent.shared, expected.agent.shared, start.agent.shared)


def _assert_same_change(found: PyTree, expected: PyTree, start: PyTree) -> None:
    found_leaves, start_leaves = jax.tree.leaves(found), jax.tree.leaves(start)
    paths = jax.tree.leaves_with_path(expected)
    for (path, wanted), x, first in zip(paths, found_leaves, start_leaves, strict=True):
        if jnp.issubdtype(x.dtype, jnp.floating):
            name = f"the change in shared{jax.tree_util.keystr(path)}"
            moved, size = (float(np.abs(y).max(initial=0)) for y in (wanted - first, wanted))
            tolerance = _OF_A_STEP * moved + 1e-6 * size + 1e-7
            changes = {name: x - first}, {name: wanted - first}
            chex.assert_trees_all_close(*changes, rtol=0, atol=tolerance)


def _blaming_the_tricks(compare: Callable[[], None], backend: str) -> None:
    """Runs `compare` with a backend's optimisations, and on failure checks if they caused it."""
    try:
        with using(default_for(backend)):
            return compare()
    except AssertionError as error:
        failure = error
    with plain():
        compare()
    raise AssertionError(
        f"The results differ with the speed tricks of a {backend}, but not under "
        "jaxrl.tuning.plain(). Either an optimisation is wrong, or the update amplifies "
        "rounding errors."
    ) from failure


@contextlib.contextmanager
def _explained(advice: str) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{advice}\n{error}") from None


def _cannot_run(reason: str) -> NoReturn:
    """Skips the test and also warns, since pytest shows warnings but by default no skip reasons."""
    warnings.warn(reason, stacklevel=2)
    raise SkipTest(reason)
