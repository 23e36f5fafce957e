"""Every fixed-size Gymnasium space, in any nesting, as observation and as action."""

import warnings

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl.envs.actions import Actions
from jaxrl.errors import BadInput
from jaxrl.spaces import Discrete, Mixed, sample

KEY = jax.random.key(0)
SMALL = jaxrl.agents.PPO(
    num_envs=2, rollout_length=4, hidden_sizes=(4,), epochs=1, minibatches=1, initial_std=30.0
)


def some_space(random, depth=2):
    shape = tuple(random.integers(1, 4, random.integers(3)).tolist())
    whole = random.choice([np.int8, np.uint8, np.int32, np.int64])
    start = random.integers(0 if whole == np.uint8 else -5, 5, shape)
    match random.integers(8 if depth else 6):
        case 0:
            return spaces.Discrete(random.integers(1, 5), start=random.integers(-3, 3))
        case 1:
            sizes = random.integers(1, 5, shape or (2,))
            return spaces.MultiDiscrete(sizes, whole, start=np.resize(start, sizes.shape))
        case 2:
            return spaces.MultiBinary(shape or 3)
        case 3:
            width = random.choice([3, 100 if np.iinfo(whole).bits == 8 else 10**6])
            return spaces.Box(whole(start), whole(start + width), shape, whole)
        case 4 | 5:
            real = random.choice([np.float16, np.float32, np.float64])
            low = random.choice([-0.1, 0.3, -np.inf])
            high = random.choice([0.7, 1.1, np.inf])
            return spaces.Box(real(low), real(high), shape, real)
        case 6:
            return spaces.Tuple(
                [some_space(random, depth - 1) for _ in range(random.integers(1, 4))]
            )
    names = random.permutation(list("zab"))[: random.integers(1, 4)].tolist()
    return spaces.Dict([(name, some_space(random, depth - 1)) for name in names])


class Strict(gymnasium.Env):
    """Takes only what its action space contains."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), (action, self.action_space)
        self.time += 1
        return self.observation_space.sample(), self.time, self.time == 3, False, {}


def first_of_batch(tree):
    return jax.tree.map(lambda x: np.asarray(x)[0, ...], tree)


def assert_contains(space, action):
    scalar = lambda x: x[()] if x.shape == () and x.dtype.kind != "f" else x  # noqa: E731
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Casting input", UserWarning)
        assert space.contains(jax.tree.map(scalar, action)), (action, space)


@pytest.mark.parametrize("xp", [np, jax.numpy], ids=["host", "export"])
def test_whatever_an_agent_gives_becomes_an_action_of_the_space(xp):
    for seed in range(200 if xp is np else 12):
        random = np.random.default_rng(seed)
        actions = Actions.of(space := some_space(random))
        choices = random.integers(0, np.array(actions.sizes, int))
        numbers = random.choice([-1e9, -0.1, 0.7, 1e9, np.nan], len(actions.bounds[0]))
        flat = np.concatenate([choices, numbers]).astype(actions.space.dtype)
        own = actions.decode(xp.asarray(flat.reshape(actions.space.shape)), xp)
        assert_contains(space, jax.tree.map(np.asarray, own))


def test_each_part_gets_its_own_entries():
    space = spaces.Dict(
        z=spaces.Discrete(3, start=-1),
        b=spaces.Tuple([spaces.Box(-9, 9, (2,)), spaces.MultiDiscrete([[2, 3], [4, 5]])]),
    )
    actions = Actions.of(space)
    assert isinstance(actions.space, Mixed) and actions.sizes == (2, 3, 4, 5, 3)
    own = actions.decode(np.float32([1, 2, 3, 4, 0, 0.5, -7]), np)
    assert jax.tree.map(lambda x: x.tolist(), own) == {"b": ([0.5, -7], [[1, 2], [3, 4]]), "z": -1}
    assert sample(actions.space, KEY).shape == (7,)


def test_a_mask_over_combinations_makes_one_choice_of_them():
    space = spaces.MultiDiscrete([3, 4])
    joint = Actions.of(space, np.ones((3, 4)))
    assert joint.space == Discrete(12)
    assert joint.decode(np.array(9), np).tolist() == [2, 1]
    assert Actions.of(spaces.MultiDiscrete([4, 4, 4]), np.ones((3, 4))).space.sizes == (4, 4, 4)
    with pytest.raises(BadInput, match="5 entries, but the actions have 7 choices"):
        Actions.of(space, np.ones(5))


GRID = spaces.MultiDiscrete([[2, 3], [4, 5]])
REPORTED = [
    (GRID, GRID),
    (
        spaces.Dict(none=spaces.Box(0, 1, (0,)), x=spaces.Box(0, 255, (0, 3), np.uint8), y=GRID),
        spaces.Dict(
            a=spaces.Discrete(2),
            b=spaces.Box(-0.1, 0.1, (1,), np.float64),
            c=spaces.MultiBinary((2, 2)),
        ),
    ),
]
DRAWN = [tuple(some_space(np.random.default_rng([n, i])) for i in range(2)) for n in range(5)]


@pytest.mark.parametrize(("observations", "actions"), REPORTED + DRAWN, ids=str)
def test_training_evaluation_and_export_stay_in_the_space(observations, actions, tmp_path):
    env = jaxrl.make_env(lambda: Strict(observations, actions))
    agent = jaxrl.agents.NormalizeObservations(SMALL)
    state, metrics = jaxrl.train(agent, env, KEY, 16)
    assert np.isfinite(metrics["loss"]).all()
    assert jaxrl.evaluate(agent, state, env, KEY, 2)["return"].tolist() == [6, 6]

    policy = jaxrl.runs.export(agent, state, tmp_path / "policy")
    wanted = jax.tree.unflatten(policy.in_tree, policy.in_avals)[0][0]
    obs = jax.tree.map(
        lambda like, x: np.asarray(x, like.dtype)[None], wanted, observations.sample()
    )
    for seed in np.arange(4, dtype=np.uint32):
        action, _ = policy.call(obs, np.zeros((1, 0), np.float32), np.ones(1, bool), seed)
        assert_contains(actions, first_of_batch(action))


class Target(Strict):
    """Pays for the second choice, and for a number near 0.5."""

    def step(self, action):
        reward = action["a"] - abs(action["b"] - 0.5)  # an array of one number
        return self.observation_space.sample(), reward, True, False, {}


@pytest.mark.learning
def test_both_parts_of_a_mixed_action_learn():
    actions = spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(-1, 1, (1,)))
    env = jaxrl.make_env(lambda: Target(spaces.Discrete(1), actions))
    agent = SMALL.replace(num_envs=8, rollout_length=16, learning_rate=0.03, initial_std=0.5)
    state, _ = jaxrl.train(agent, env, KEY, 5000)
    assert jaxrl.evaluate(agent, state, env, KEY, 2, greedy=True)["return"].min() > 0.85


def test_curiosity_takes_a_mixed_action():
    env = jaxrl.make_env(lambda: Strict(*REPORTED[1]))
    _, metrics = jaxrl.train(jaxrl.agents.Curious(SMALL, hidden_size=4, minibatches=1), env, KEY, 8)
    assert np.isfinite(metrics["curiosity_inverse_loss"]).all()


@pytest.mark.parametrize("space", [spaces.Text(3), spaces.OneOf([GRID]), spaces.Sequence(GRID)])
def test_a_space_with_no_fixed_size_is_refused(space):
    for pair in ((space, GRID), (GRID, space)):
        with pytest.raises(BadInput, match=f"{type(space).__name__} has no fixed size"):
            jaxrl.make_env(lambda pair=pair: Strict(*pair))
