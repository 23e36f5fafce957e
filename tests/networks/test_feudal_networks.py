import chex
import jax
import numpy as np
import pytest

from jaxrl.agents.feudal.networks import DilatedLSTM, Manager, Pairs, Worker
from jaxrl.networks.memory import Core
from jaxrl.spaces import Discrete, MultiDiscrete

T, B, FEATURES, SIZE = 14, 2, 5, 3
rng = np.random.default_rng(0)
X = rng.normal(size=(T, B, FEATURES)).astype(np.float32)
FIRST = np.zeros((T, B), bool)
FIRST[0] = FIRST[[8, 10], 1] = True


def stale(rows):
    """A memory full of an earlier episode."""
    return Pairs(*np.ones((2, rows, B, SIZE), np.float32), np.full((rows, B), rows, np.int32))


def random_weights(module, *inputs):
    shapes = jax.eval_shape(module.init, jax.random.key(0), *inputs)
    return jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), shapes)


def naive_manager(params, horizon, dilation, b):
    """The paper's r pairs, of which step t updates number t mod r and no other."""
    state, core = params["state"], params["core"]
    goals = []
    for x, first in zip(X[:, b].astype(float), FIRST[:, b], strict=True):
        if first:
            pairs, outputs = np.zeros((dilation, 2, SIZE)), []
        pair = pairs[len(outputs) % dilation]
        s = np.maximum(x @ state["kernel"] + state["bias"], 0)
        gates = s @ core["Dense_0"]["kernel"] + core["Dense_0"]["bias"]
        write, forget, candidate, read = np.split(gates + pair[0] @ core["recurrent"], 4)
        pair[1] = pair[1] / (1 + np.exp(-forget - 3)) + np.tanh(candidate) / (1 + np.exp(-write))
        pair[0] = np.tanh(pair[1]) / (1 + np.exp(-read))
        outputs.append(pair[0].copy())
        pooled = np.sum(outputs[-horizon:], 0)
        goals.append(pooled / np.linalg.norm(pooled))
    return goals


@pytest.mark.parametrize(("horizon", "dilation"), [(3, 3), (2, 4), (5, 2)])
def test_the_manager_updates_one_pair_a_step_and_pools_the_last_c(horizon, dilation):
    manager, past = Manager(SIZE, horizon, dilation), stale(max(horizon, dilation))
    weights = random_weights(manager, past, X, FIRST)
    expected = np.stack([naive_manager(weights["params"], horizon, dilation, b) for b in (0, 1)], 1)
    apply = jax.jit(manager.apply)
    for start in (0, T // 2):
        rows = slice(start, start + T // 2)
        plan = apply(weights, past, X[rows], FIRST[rows])
        np.testing.assert_allclose(plan.goal, expected[rows], atol=1e-4)
        past = Pairs(*(np.asarray(x)[-len(past.seen) :] for x in plan.pairs))


def test_without_dilation_it_is_a_plain_lstm():
    dilated, plain, past = DilatedLSTM(SIZE, 1), Core("lstm", SIZE, forget_bias=3.0), stale(1)
    weights = random_weights(dilated, past, X, FIRST)
    pairs = jax.jit(dilated.apply)(weights, past, X, FIRST)
    (_, cell), outputs = jax.jit(plain.apply)(weights, (past.hidden[0], past.cell[0]), X, FIRST)
    chex.assert_trees_all_close((pairs.hidden, pairs.cell[-1]), (outputs, cell), atol=1e-6)


@pytest.mark.parametrize(
    ("space", "allowed", "choices"),
    [(Discrete(4), None, 4), (MultiDiscrete((2, 4)), np.arange(6) < 5, 2 * 3)],
)
def test_zero_goals_give_a_uniform_policy_over_the_allowed_actions(space, allowed, choices):
    worker, memory = Worker(space, SIZE, 2), (np.zeros((B, SIZE), np.float32),) * 2
    weights = random_weights(worker, memory, X, X, FIRST, allowed)
    entropy = jax.jit(
        lambda goals: worker.apply(weights, memory, X, goals, FIRST, allowed)[1].entropy()
    )
    np.testing.assert_allclose(entropy(0 * X), np.log(choices), atol=1e-6)
    assert entropy(X).mean() < np.log(choices) - 0.05
