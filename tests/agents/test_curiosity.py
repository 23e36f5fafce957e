import dataclasses
import functools
from operator import itemgetter
from typing import ClassVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl import spaces
from jaxrl.agents import A2C, Curious, NormalizeObservations, NormalizeRewards
from jaxrl.agents.curiosity.agent import Transitions
from jaxrl.agents.curiosity.visits import Visits
from jaxrl.errors import BadInput
from jaxrl.learning.learner import Learner
from jaxrl.runs.config.layers import resolve
from jaxrl.settings import static
from jaxrl.spaces import Box, Discrete, MultiDiscrete
from jaxrl.testing import Contract
from jaxrl.types import AgentState, Spec, TimeStep, Trajectory

KEY = jax.random.key(0)
TINY = {"encoder_sizes": (3,), "hidden_size": 7, "epochs": 1, "minibatches": 1}


class TestContract(Contract):
    ignores_units = True
    agent = Curious(
        A2C(
            num_envs=4,
            rollout_length=6,
            optimizer="sgd",
            learning_rate=0.05,
            hidden_sizes=(),
            shared_network=True,
        ),
        optimizer="sgd",
        normalize_bonus=True,
        **TINY,
    )
    env = jaxrl.make_env("SparseGrid", size=2, max_steps=3, noise=1)
    changes: ClassVar = {"encoder": "identity"}


class TestEpisodicContract(TestContract):
    agent = TestContract.agent.replace(episodic=True, normalize_bonus=False)
    env = jaxrl.make_env("SparseGrid", size=2, max_steps=3)


class Witness(Learner):
    """Reports the keys and rows that it is given. Its loss is a policy gradient of one weight."""

    def init(self, spec, key):
        return AgentState(spec, {"weight": jnp.float32(1), "key": jax.random.key_data(key)})

    def learn(self, state, trajectory, key, progress, axis_name):
        loss = state.shared["weight"] * trajectory.after.reward.sum()
        return state, {"steps": trajectory.steps, "key": jax.random.key_data(key), "loss": loss}


# One environment: an episode that is cut after two steps, a reset, and a step of the next.
SPEC = Spec(Box((2,)), Discrete(3))
OBS = np.array([[0, 1], [1, 1], [2, 0], [9, 9], [3, 1]], np.float32)[:, None]
LAST = np.array([0, 0, 1, 0, 0], bool)[:, None]
REWARD = np.array([0, 1, 2, 0, 3], np.float32)[:, None]
WINDOW = Trajectory(
    TimeStep(OBS, np.roll(LAST, 1), LAST, REWARD, np.zeros_like(LAST)),
    action=np.array([[0], [2], [1], [1]]),
    extras=np.array([[0], [2], [1], [1]]),
    start_memory=((), ()),
    end_memory=((), ()),
    ended=LAST[1:],
    episodes={"return": REWARD[1:], "length": REWARD[1:]},
)
BATCH = Transitions(OBS[:-1], WINDOW.action, OBS[1:], ~LAST[:-1])
WITNESSED = Curious(Witness(0.1, 1, 4), 0.5, 0.25, optimizer="sgd", **TINY)


@functools.cache
def start():
    return jax.jit(lambda: WITNESSED.init(SPEC, KEY))()


@jax.jit
def learn(agent, state):
    return agent.learn(state, WINDOW, KEY, 0.0, None)


def module(state):
    return state.shared["own"]["model"].params


@functools.cache
def naive_errors():
    """The forward model's error for the window's transitions, in NumPy."""
    params = jax.device_get(module(start()))

    def dense(layer, x):
        return x.astype(np.float64) @ layer["kernel"] + layer["bias"]

    x = dense(params["encoder"]["Torso_0"]["Dense_0"], OBS)
    features = np.where(x > 0, x, np.expm1(x))
    inputs = np.concatenate([features[:-1], np.eye(3)[WINDOW.action]], -1)
    predicted = dense(params["forward"], dense(params["forward_hidden"], inputs).clip(0))
    return ((predicted - features[1:]) ** 2).sum(-1)[:, 0] / 2


def test_each_action_is_paid_the_old_modules_error_on_its_true_successor():
    bonus = 0.5 * naive_errors() * [1, 1, 0, 1]
    state, metrics = learn(WITNESSED, start())
    seen = metrics["steps"]
    np.testing.assert_allclose(seen.reward[1:, 0], 0.25 * REWARD[1:, 0] + bonus, rtol=1e-5)
    chex.assert_trees_all_equal(seen.replace(reward=REWARD), WINDOW.steps)
    assert metrics["curiosity_bonus"] == pytest.approx(bonus.sum() / 3, rel=1e-5)
    # The row that two windows share has the same bonus in both.
    assert learn(WITNESSED, state)[1]["steps"].reward[0, 0] == pytest.approx(bonus[-1], rel=1e-5)


def test_the_episodic_bonus_is_the_relative_error_of_observations_that_are_new_in_the_episode():
    agent, errors = WITNESSED.replace(episodic=True, reward_weight=0.0), naive_errors()
    bonus = 0.5 * np.sqrt(errors / errors[[0, 1, 3]].mean()) * [1, 1, 0, 1]
    state = jax.jit(lambda: agent.init(SPEC, KEY))()
    np.testing.assert_allclose(learn(agent, state)[1]["steps"].reward[1:, 0], bonus, rtol=1e-5)
    back = WINDOW.replace(steps=WINDOW.steps.replace(obs=OBS[[0, 1, 0, 3, 1]]))
    paid = jax.jit(agent.learn, static_argnums=4)(state, back, KEY, 0.0, None)[1]["steps"].reward
    np.testing.assert_array_equal(paid[1:, 0] > 0, [True, False, False, True])


def test_the_episodic_bonus_refuses_observations_whose_scale_drifts():
    agent = Curious(A2C(scale_observations=False), episodic=True)
    with pytest.raises(BadInput, match="episodic bonus would not recognise"):
        NormalizeObservations(NormalizeRewards(agent)).check(SPEC)
    NormalizeObservations(Curious(A2C(), episodic=True)).check(SPEC)

    class Mine(A2C):
        episodic: bool = static(True, "It has nothing to do with the bonus.")

    NormalizeObservations(Mine(scale_observations=False)).check(SPEC)


def test_visits_agree_with_a_set_for_each_episode_across_windows():
    rng = np.random.default_rng(0)
    obs = {
        "x": rng.choice(np.float32([-0.0, 0.0, 0.5]), (41, 3, 2)),
        "n": rng.integers(2, size=(41, 3)),
    }
    first = rng.random((41, 3)) < 0.1
    expected = np.zeros_like(first)
    for env in range(3):
        seen = set()
        for t in range(41):
            seen, row = set() if first[t, env] else seen, (*obs["x"][t, env], obs["n"][t, env])
            expected[t, env] = row not in seen
            seen.add(row)
    steps, visits = TimeStep(obs, first, first, first, first), Visits.create(3)
    for t in range(0, 40, 4):
        visits, new = jax.jit(Visits.record)(
            visits, jax.tree.map(itemgetter(slice(t, t + 5)), steps)
        )
        np.testing.assert_array_equal(new, expected[t + 1 : t + 5])


def test_the_bonus_is_normalised_over_valid_rows_and_the_sum_is_clipped():
    errors = naive_errors()[[0, 1, 3]]
    expected = 0.25 * REWARD[[1, 2, 4], 0] + 0.5 * errors / errors.std()
    limit = float(np.sort(expected)[1:].mean())
    _, metrics = learn(WITNESSED.replace(normalize_bonus=True, clip=limit), start())
    seen = np.asarray(metrics["steps"].reward)[[1, 2, 4], 0]
    np.testing.assert_allclose(seen, expected.clip(max=limit), rtol=1e-4)


def test_the_modules_gradient_is_clipped_and_its_rate_defaults_to_the_agents():
    state, _ = learn(WITNESSED.replace(curiosity_max_grad_norm=0.5), start())
    after, before = (jax.tree.leaves(jax.device_get(module(s))) for s in (state, start()))
    step = np.concatenate([np.ravel(a - b) for a, b in zip(after, before, strict=True)])
    assert np.linalg.norm(step) == pytest.approx(0.1 * 0.5, rel=1e-4)


def test_without_a_bonus_the_agent_gets_exactly_what_it_would_alone():
    plain = WITNESSED.agent.init(SPEC, KEY)
    state, metrics = learn(WITNESSED.replace(bonus_weight=0.0, reward_weight=1.0), start())
    own = {name: x for name, x in metrics.items() if not name.startswith("curiosity_")}
    alone = WITNESSED.agent.learn(plain, WINDOW, KEY, 0.0, None)
    chex.assert_trees_all_equal((WITNESSED.inner(state), own), alone)


def test_no_gradient_passes_between_the_policy_and_the_module():
    @jax.jit
    def slopes(state):
        def both(weight, scale):
            own, inner = state.shared["own"], state.shared["inner"] | {"weight": weight}
            model = own["model"]._replace(params=optax.tree.scale(scale, module(state)))
            shared = {"inner": inner, "own": own | {"model": model}}
            metrics = learn(WITNESSED, state.replace(shared=shared))[1]
            return metrics["loss"], metrics["curiosity_loss"]

        return jax.jacrev(both, (0, 1))(1.0, 1.0)

    assert (np.array(slopes(start())) != 0).tolist() == [[True, False], [False, True]]


@pytest.mark.parametrize("detach", [False, True])
def test_which_losses_train_the_encoder(detach):
    @jax.jit
    def moves_encoder(agent):
        grads = jax.grad(lambda p: agent.loss(SPEC, p, BATCH)[0])(module(start()))
        return optax.tree.norm(grads["encoder"]) > 0

    start()
    agent = WITNESSED.replace(detach_features=detach)
    assert moves_encoder(agent.replace(forward_weight=0.0))
    assert moves_encoder(agent.replace(forward_weight=1.0)) != detach


def test_familiar_transitions_earn_less_than_unseen_ones():
    agent = WITNESSED.replace(epochs=300)
    state, _ = learn(agent, start())
    bonus = jax.jit(lambda batch: agent.bonus(state, batch, None)[0].sum())
    assert bonus(BATCH) < 0.2 * bonus(BATCH._replace(obs=OBS[1:], next_obs=OBS[:-1]))


@pytest.mark.parametrize(
    ("obs", "action", "encoder", "features", "action_inputs"),
    [
        (Box((42, 42, 4), np.uint8), Discrete(5), "auto", 288, 5),
        ({"a": Box((12, 12, 1)), "b": Discrete(4)}, MultiDiscrete((2, 4)), "auto", 32 + 3, 6),
        (Box((12, 12, 1)), Box((2, 2), low=-1, high=3), "mlp", 3, 4),
        (Box((6,)), Box(()), "identity", 6, 1),
    ],
)
def test_every_kind_of_space_fits(obs, action, encoder, features, action_inputs):
    network = WITNESSED.replace(encoder=encoder).network(Spec(obs, action))
    outputs, variables = jax.eval_shape(
        lambda: network.init_with_output(KEY, *spaces.zeros((obs, action, obs), 7, 2))
    )
    assert [x.shape for x in outputs] == [(7, 2), (7, 2, features), (7, 2, features)]
    assert variables["params"]["forward_hidden"]["kernel"].shape[0] == features + action_inputs


def test_continuous_actions_are_scored_by_squared_error_within_their_bounds():
    network = WITNESSED.network(Spec(Box((2,)), Box((1,), low=100, high=300)))
    inputs = OBS[:3, 0], np.array([[100.0], [200.0], [250.0]]), OBS[:3, 0]
    zeros = jax.tree.map(lambda x: np.zeros(x.shape), jax.eval_shape(network.init, KEY, *inputs))
    errors = -jax.jit(network.apply)(zeros, *inputs).log_probs - np.log(2 * np.pi) / 2
    np.testing.assert_allclose(errors, [0.5, 0, 0.125], atol=1e-6)


def test_bad_input_is_refused():
    with pytest.raises(BadInput, match="for one agent"):
        WITNESSED.check(dataclasses.replace(SPEC, agents=3))
    with pytest.raises(BadInput, match="4 rows do not divide into 3 curiosity_minibatches"):
        WITNESSED.replace(minibatches=3).check(SPEC)


def test_the_a3c_preset_keeps_and_scales_the_reward_but_not_the_bonus():
    def agent(**flags):
        return resolve("a2c", "CartPole-v1", preset="a3c", flags=flags).make_agent({})

    scaled = agent(), agent(curiosity=True)
    assert [type(each) for each in scaled] == [NormalizeRewards] * 2
    plain, curious = (each.agent for each in scaled)
    assert (type(plain), plain.memory, plain.rollout_length) == (A2C, "gru", 20)
    assert (curious.agent, curious.reward_weight, curious.encoder) == (plain, 1, "identity")
    curious.check(Spec(Box((4,)), Discrete(2)))
