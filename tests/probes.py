"""Tiny environments whose right answers are known. Each is also a `tests.probes:NAME` factory."""

import jax
import jax.numpy as jnp

from jaxrl.settings import opaque, static, traced
from jaxrl.spaces import Box, Discrete, MultiDiscrete
from jaxrl.types import Env, Persistent, Spec, TimeStep


class Clock(Env):
    """Shows the time and pays 1 a step, until a limit that truncates or terminates."""

    limit: int = static(3, "Steps in an episode.")
    terminal: bool = static(False, "Whether the limit is a true ending.")
    blind: bool = static(False, "Show 1 in place of the time.")
    reward: float = traced(1.0, "The reward.")

    @property
    def spec(self):
        return Spec(Box((1,)), Discrete(2))

    def observe(self, time):
        return jnp.ones(1) if self.blind else jnp.full(1, time, jnp.float32)

    def reset(self, key, progress):
        return 0, TimeStep.start(self.observe(0))

    def step(self, time, action, key, progress):
        over = time + 1 >= self.limit
        row = TimeStep.after(self.observe(time + 1), self.reward, over & self.terminal, over)
        return time + 1, row


class Lottery(Env):
    """Draws a number, shows it, and lasts 1 step if it is below a half and 10 if not."""

    @property
    def spec(self):
        return Spec(Box((1,)), Discrete(2))

    def reset(self, key, progress):
        number = jax.random.uniform(key, (1,))
        return (number, 0), TimeStep.start(number, stats={"number": number[0]})

    def step(self, state, action, key, progress):
        number, time = state[0], state[1] + 1
        over = time >= jnp.where(number[0] < 0.5, 1, 10)
        return (number, time), TimeStep.after(number, 1.0, over, stats={"number": number[0]})


class Echo(Env):
    """Shows and pays the action just taken, and never ends."""

    @property
    def spec(self):
        return Spec(Box((1,)), Discrete(5))

    def reset(self, key, progress):
        return (), TimeStep.start(jnp.full(1, -1.0))

    def step(self, state, action, key, progress):
        return (), TimeStep.after(jnp.full(1, action, jnp.float32), action, False)


class Poisoned(Clock):
    """Turns one quantity into NaN from some point of the run on."""

    after: float = traced(2.0, "The progress from which it does.")
    quantity: str = static("reward", "reward or obs.")

    def step(self, time, action, key, progress):
        time, row = super().step(time, action, key, progress)
        value = jnp.where(progress >= self.after, jnp.nan, getattr(row, self.quantity))
        return time, row.replace(**{self.quantity: value})


class Quiz(Env):
    """One step: a dict observation shows a number in three forms, and the action must name it.

    With a mask, the last choice is forbidden, and would be paid most.
    """

    action: object = opaque(Discrete(3))
    masked: bool = opaque(False)

    @property
    def spec(self):
        obs = {"image": Box((12, 12, 1), "uint8"), "id": Discrete(2), "scalar": Box(())}
        return Spec(obs, self.action, self.masked)

    def fields(self, number):
        image = jnp.full((12, 12, 1), 255 * number, jnp.uint8)
        obs = {"image": image, "id": number, "scalar": jnp.float32(100 + number)}
        mask = jnp.arange(self.action.choices) < self.action.choices - 1 if self.masked else None
        return {"obs": obs, "action_mask": mask}

    def reset(self, key, progress):
        number = jax.random.randint(key, (), 0, 2)
        return number, TimeStep.start(**self.fields(number))

    def step(self, number, action, key, progress):
        reward = 1 - jnp.abs(action - number).mean()
        if isinstance(self.action, Discrete | MultiDiscrete):
            reward = jnp.where(action.ravel()[-1] == 2, 5.0, (action == number).mean())
        return number, TimeStep.after(reward=reward, terminated=True, **self.fields(number))


class Tally(Env):
    """Keeps a random start, plus one for each real step ever taken, across episodes of 2 steps."""

    @property
    def spec(self):
        return Spec(Box((1,)), Discrete(2))

    def reset(self, key, progress):
        return (Persistent(jax.random.uniform(key)), 0), TimeStep.start(jnp.zeros(1))

    def step(self, state, action, key, progress):
        total, time = state[0].value + 1, state[1] + 1
        return (Persistent(total), time), TimeStep.after(jnp.zeros(1), total, time >= 2)
