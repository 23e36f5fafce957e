"""A picture of real frames above those that I2A's model imagines from the first."""

import jax
import numpy as np
from PIL import Image
from tables import IMAGES

from jaxrl.agents import I2A
from jaxrl.agents.i2a.model_fitting import with_past
from jaxrl.envs.drawing import enlarge
from jaxrl.training.loop import collect
from jaxrl.types import Env, TrainState

SHOWN = 8  # frames


def draw_imagination(agent: I2A, state: TrainState, env: Env) -> None:
    spec, params, fitting = env.spec, state.agent.shared["environment_model"], agent.fitting()
    window = jax.device_get(jax.jit(collect)(agent.replace(rollout_length=SHOWN), env, state, 1)[1])
    which = window.after.labels["follows"].all(0).argmax()  # with no death and no new level
    real = window.steps.obs[:SHOWN, which]

    @jax.jit
    def painted(seen: jax.Array, action: jax.Array) -> jax.Array:
        return fitting.painted(spec, fitting.predict(spec, params, seen, action)[0])

    imagined, past = [real[0]], tuple(mean[which] for mean in window.start_memory)
    for action in window.action[: SHOWN - 1, which]:
        cells = painted(with_past(imagined[-1], past), action)
        past = fitting.faded(past, imagined[-1])
        imagined.append(np.float32(spec.constants["palette"])[cells])
    tiles = np.pad([real, imagined], [(0, 0), (0, 0), (1, 0), (1, 0), (0, 0)], constant_values=0.5)
    sheet = np.pad(np.vstack([np.hstack(row) for row in tiles]), [(0, 1), (0, 1), (0, 0)], "wrap")
    Image.fromarray(enlarge(255 * sheet, 1000)).save(IMAGES / "i2a-imagined.png")
