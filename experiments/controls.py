"""The controls and the task that the files in experiments/studies name."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.agents import A2C
from jaxrl.envs.tasks.module_library import Examples, TrainableLibrary
from jaxrl.networks.layers import Conv
from jaxrl.settings import static, traced
from jaxrl.types import Agent, AgentState, Metrics, PyTree, Spec, TimeStep, Trajectory


class LSTM(A2C):
    """A2C on one torso and LSTM, whose gates may start as those of FeUdal's worker do."""

    memory = "lstm"
    shared_network = True
    activation = "relu"
    gate_bias: float = traced(0.0, "0 is A2C's start, and 1 is FeUdal's.", low=0)

    def initial_params(self, spec: Spec, key: Array) -> PyTree:
        params = super().initial_params(spec, key)
        biases = np.repeat(np.float32([-2, 2, 0, 0]), self.memory_size)  # write, forget, the rest
        params["policy"]["core"]["Dense_0"]["bias"] += self.gate_bias * biases
        return params


class RandomSearch(Agent):
    """Tries random compositions of a library's modules, and keeps the best.

    The library's weights improve as the search goes on, so the best composition is sometimes
    played again. That trains its modules, and brings its score up to date.
    """

    num_envs: int = static(1, "Compositions tried at once.", low=1, high=1)
    stop_chance: float = traced(0.2, "The chance of STOP at each choice.", low=0, high=1)
    replay_chance: float = traced(0.0, "The chance of playing the best again.", low=0, high=1)

    def batch_shape(self, spec: Spec) -> tuple[int, int]:
        return spec.horizon + 1, self.num_envs

    def init(self, spec: Spec, key: Array) -> AgentState:
        stop = jnp.full(spec.horizon + 1, spec.constants["modules"], jnp.int32)
        return AgentState(spec, {"best": stop, "score": jnp.float32(0)})

    def initial_memory(self, spec: Spec) -> PyTree:
        return jnp.int32(0), jnp.array(False)  # the number of choices, and whether it replays

    def act(
        self, state: AgentState, memory: PyTree, timestep: TimeStep, noise: Array, greedy: bool
    ) -> tuple[Array, PyTree, PyTree]:
        coins, stop = jax.random.uniform(noise, 3), state.spec.constants["modules"]
        place = jnp.where(timestep.first, 0, memory[0])
        replays = jnp.where(timestep.first, coins[0] < self.replay_chance, memory[1])
        stops = (coins[1] < self.stop_chance) | (place >= state.spec.horizon - 1)
        drawn = jnp.where(stops, stop, jnp.int32(coins[2] * stop))
        action = jnp.where(replays | greedy, state.shared["best"][place], drawn)
        return action, (place + 1, replays), ()

    def learn(
        self, state: AgentState, window: Trajectory, *_: object
    ) -> tuple[AgentState, Metrics]:
        valid, best = window.valid[:, 0], state.shared["best"]
        played = jnp.where(valid, window.action[:, 0], state.spec.constants["modules"])
        score = window.after.reward[:, 0].sum(where=valid)
        takes = (score > state.shared["score"]) | (played == best).all()
        new = {"best": played, "score": score}
        shared = jax.tree.map(lambda x, old: jnp.where(takes, x, old), new, state.shared)
        return state.replace(shared=shared), {}


def digits(test: bool = False) -> TrainableLibrary:
    """Of scikit-learn's 1,797 digits, 1,197 train the modules and 300 give the reward.

    With `test`, the last 300 give it, which no search has seen.
    """
    from sklearn.datasets import load_digits

    data = load_digits()
    images = (data.images[..., None] / 8 - 1).astype(np.float32)
    splits = np.split(np.random.default_rng(0).permutation(len(images)), [-600, -300])
    training, *held_out = (Examples(images[rows], data.target[rows]) for rows in splits)
    convolution = Conv(16, 3, padding="SAME", gain=1.0)
    return TrainableLibrary(
        stem=convolution,
        modules=(convolution, convolution, convolution, nn.relu),
        head=ten_channel_means,
        training=training,
        validation=held_out[test],
        validation_size=300,
        batch_size=16,
    )


def ten_channel_means(x: Array) -> Array:
    return x[..., :10].mean((1, 2))
