"""Users' modules, with dropout and batch statistics, and critics that see more than the actor."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxrl
from jaxrl.agents import A2C, PPO
from jaxrl.learning.fit import Model, fit
from jaxrl.spaces import Box, Discrete
from jaxrl.types import Spec, TimeStep
from tests.probes import Clock, Quiz

KEY = jax.random.key(0)
SMALL = {"num_envs": 8, "rollout_length": 6, "hidden_sizes": (8,), "learning_rate": 1e-2}
SPEC = Spec(Box((2,)), Discrete(2))
ROWS = np.random.default_rng(0).normal(5, 2, (2, 16, 2)).astype(np.float32)


class Linen(nn.Module):
    rate: float = 0.5

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.75)(x)
        return nn.Dropout(self.rate, deterministic=not train)(nn.Dense(8)(x))


class NNX(nnx.Module):
    def __init__(self, rngs, inputs=2, rate=0.5):
        self.layers = nnx.Sequential(
            nnx.BatchNorm(inputs, momentum=0.75, rngs=rngs),
            nnx.Linear(inputs, 8, rngs=rngs),
            nnx.Dropout(rate, rngs=rngs),
        )

    def __call__(self, x):
        return self.layers(x)


def values(agent, params, obs):
    rows = TimeStep.start(obs).replace(first=jnp.zeros(len(obs), bool))
    return agent.unroll(SPEC, params, ((), ()), rows)[2]


def named(params, *words):
    pairs = jax.tree.leaves_with_path(params)
    [found] = [x for path, x in pairs if all(w in jax.tree_util.keystr(path) for w in words)]
    return found


@pytest.mark.parametrize(
    "module", [Linen(), NNX, NNX(nnx.Rngs(0))], ids=["linen", "nnx class", "nnx instance"]
)
def test_only_gradient_steps_drop_out_and_move_the_statistics(module):
    agent, shrinking = PPO(module=module), optax.adamw(1e-6, weight_decay=1e5)

    def loss(params, obs):
        # Two passes must leave the statistics as one does.
        first = values(agent, params, obs)
        return (first + values(agent, params, obs)).mean(), {"first": first[0]}

    def steps(params, obs, key):
        model = Model.create(params, shrinking)
        return fit(loss, model, shrinking, obs, axis_name="i", key=key, epochs=2)

    params = jax.jit(lambda: agent.initial_params(SPEC, KEY))()
    on_devices = jax.jit(jax.vmap(steps, (None, 0, None), axis_name="i"))
    model, metrics = on_devices(params, ROWS, KEY)
    expected = (1 - 0.75**2) * ROWS.mean((0, 1))
    np.testing.assert_allclose(named(model.params, "value", "mean"), [expected] * 2, rtol=1e-5)
    assert on_devices(params, ROWS, jax.random.key(1))[1]["first"][0] != metrics["first"][0]

    trained = jax.tree.map(lambda x: x[0], model.params)
    acting = jax.jit(lambda params, obs: values(agent, params, obs))
    np.testing.assert_allclose(
        acting(trained, ROWS[0])[::-1], acting(trained, ROWS[0, ::-1]), atol=1e-6
    )
    np.testing.assert_allclose(acting(trained, ROWS[0])[0], acting(trained, ROWS[0, [0] * 16])[0])
    untrained = trained | {"module_state": params["module_state"]}
    assert not np.allclose(acting(trained, ROWS[0]), acting(untrained, ROWS[0]))


def test_an_nnx_instance_brings_its_weights_and_a_class_draws_them():
    def kernel(module, seed):
        params = jax.jit(lambda key: PPO(module=module).initial_params(SPEC, key))
        return named(params(jax.random.key(seed)), "value", "torso", "kernel")

    given = NNX(nnx.Rngs(0))
    np.testing.assert_array_equal(kernel(given, 1), given.layers.layers[1].kernel[...])
    assert not np.array_equal(kernel(NNX, 0), kernel(NNX, 1))
    assert not given.layers.layers[2].deterministic, "the user's object was changed"


class Scalar(Linen):
    def __call__(self, obs, train):
        return super().__call__(obs["scalar"], train)


@pytest.mark.learning
def test_a_module_with_statistics_learns_and_resumes_exactly(tmp_path):
    """The observation is 100 or 101, which only its statistics let the network tell apart."""
    agent = A2C(**SMALL, module=Scalar(0.1), critic_module=lambda rngs: Keyed(rngs))
    options = {"quiet": True, "tensorboard": False, "anneal_entropy": False, "devices": 1}
    options |= {"anneal_learning_rate": False, "scale_observations": False}
    summary = jaxrl.runs.run(agent, Quiz(), tmp_path / "whole", steps=4800, **options)
    assert summary["runs"][0]["eval_greedy"]["return"] > 0.95
    jaxrl.runs.run(agent, Quiz(), tmp_path / "cut", steps=2400, **options)
    jaxrl.runs.resume(tmp_path / "cut", agent=agent, env=Quiz(), steps=4800, quiet=True)
    states = [jaxrl.load(tmp_path / x, agent=agent, env=Quiz())[1] for x in ("whole", "cut")]
    chex.assert_trees_all_equal(*(state.agent for state in states))


class Keyed(NNX):
    def __init__(self, rngs):
        super().__init__(rngs, 1, 0.1)

    def __call__(self, obs):
        return super().__call__(obs["scalar"])


class Counting(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x + self.variable("tally", "calls", lambda: jnp.int32(0)).value


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Sequential([nn.Dense(2), nn.Dropout(0.5, deterministic=False)]), "argument `train`"),
        (nn.Sequential([nn.BatchNorm(use_running_average=False)]), "argument `train`"),
        (Counting(), "tally/policy/torso/module/calls is not"),
        (Linen, "Give an instance"),
        (lambda rngs: 3, "must make an NNX module"),
    ],
)
def test_a_module_that_cannot_work_is_refused(module, message):
    with pytest.raises(jaxrl.BadInput, match=message):
        jaxrl.train(PPO(module=module), Clock(), KEY, 1)


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_the_actor_never_sees_what_is_privileged(memory):
    agent, spec = PPO(privileged=("id", "image"), memory=memory, torso="mlp"), Quiz().spec

    @jax.jit
    def outputs(number):
        obs = Quiz().fields(number)["obs"] | {"scalar": jnp.float32(1)}
        row = jax.tree.map(lambda x: x[None], TimeStep.start(obs))
        params = agent.initial_params(spec, KEY)
        return agent.unroll(spec, params, agent.initial_memory(spec), row)[1:]

    (policy, value), (other_policy, other_value) = outputs(0), outputs(1)
    np.testing.assert_array_equal(policy.logits, other_policy.logits)
    assert value != other_value


@pytest.mark.parametrize(
    ("settings", "env", "message"),
    [
        ({"privileged": ("ID",)}, Quiz(), "Did you mean 'id'"),
        ({"privileged": ("id", "image", "scalar")}, Quiz(), "Leave one for the actor"),
        ({"privileged": ("id",)}, Clock(), "entries of a dict"),
        ({"privileged": "id"}, Quiz(), r"must be written \('id',\)"),
        ({"privileged": ("id",), "shared_network": True}, Quiz(), "Turn shared_network off"),
        ({"critic_module": Linen(), "shared_network": True}, Clock(), "Turn shared_network off"),
    ],
)
def test_a_critic_that_cannot_see_more_is_refused(settings, env, message):
    with pytest.raises(jaxrl.BadInput, match=message):
        jaxrl.init(A2C(**settings), env, KEY)
