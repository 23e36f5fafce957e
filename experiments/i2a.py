"""I2A against the copy model and A2C on MiniPacman, with the figures of docs/agents/i2a.md.

All three get the same number of frames, counting those of I2A's earlier stages. Finished runs in
--out are kept, and interrupted ones go on.
"""

import json
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from films import film
from PIL import Image
from tables import IMAGES, RESULTS

import jaxrl
from jaxrl.agents import I2A
from jaxrl.envs.drawing import enlarge
from jaxrl.networks.i2a import Outlook
from jaxrl.runs.config import resolve
from jaxrl.training.loop import collect
from jaxrl.types import Agent, AgentState, Env, TrainState, Trajectory

PRESETS = {"small": "small", "full": None}
AT_ONCE = 8  # episodes; a small group does not wait long for its longest
WINDOWS = 100  # of held-out play
SHOWN = 8  # frames in the picture
FILMED = 4  # episodes
POINTS = 45  # on each curve


class Shuffled(I2A):
    """I2A whose rollouts are, if `shuffled`, dealt to the actions in a new order at each step."""

    shuffled: bool = True

    def imagine(self, state: AgentState, frame: jax.Array, noise: jax.Array) -> Outlook:
        _, frames, rewards = super().imagine(state, frame, noise)
        # The first imagined actions are forced, so their noise is free to draw the order.
        order = jnp.where(self.shuffled, noise[0, 0].argsort(), jnp.arange(noise.shape[1]))
        return Outlook(frame, frames[:, order], rewards[:, order])


def trained(folder: Path, name: str, env: str, **settings: Any) -> tuple[Any, TrainState]:
    if not folder.exists():
        jaxrl.runs.run(name, env, folder, **settings)
    elif status(folder) != "finished":
        jaxrl.runs.resume(folder)
    if status(folder) != "finished":
        raise SystemExit(f"{folder}: {status(folder)}.")
    return jaxrl.load(folder)


def status(folder: Path) -> str:
    return json.loads((folder / "summary.json").read_text())["runs"][0]["status"]


@jax.jit
def returns(agent: Agent, state: TrainState, env: Env, keys: jax.Array) -> jax.Array:
    return jax.lax.map(lambda key: jaxrl.evaluate(agent, state, env, key, AT_ONCE)["return"], keys)


@jax.jit
def held_out(agent: I2A, state: TrainState, env: Env) -> tuple[dict, Trajectory]:
    """The model's figures on each of WINDOWS new windows of the trained agent's play."""
    params = state.agent.shared["environment_model"]

    def play(state: TrainState, _: None) -> tuple[TrainState, Trajectory]:
        actors, window = collect(agent, env, state, 1.0)
        return state.replace(actors=actors, updates=state.updates + 1), window.replace(extras=())

    windows = jax.lax.scan(play, state, length=WINDOWS)[1]
    return jax.lax.map(
        lambda w: agent.fitting().loss(env.spec, None, params, w)[1], windows
    ), windows


def draw_imagination(agent: I2A, state: TrainState, windows: Trajectory, out: Path) -> None:
    """Real frames above those that the model imagines from the first, given the same actions."""
    spec, params = state.agent.spec, state.agent.shared["environment_model"]
    predict, palette = jax.jit(agent.fitting().predict, static_argnums=0), spec.constants["palette"]
    rows = windows.steps.obs[:, :-1], windows.steps.first[:, :-1], windows.action  # [WINDOWS, T, B]
    frames, first, actions = (np.concatenate(x[:, :, 0]) for x in rows)
    start = first.argmax()  # of the first new episode
    real, imagined = frames[start : start + SHOWN], [frames[start]]
    for action in actions[start : start + SHOWN - 1]:
        cells = predict(spec, params, imagined[-1], action)[0].argmax(-1)
        imagined.append(np.float32(palette)[cells])
    tiles = np.pad([real, imagined], [(0, 0), (0, 0), (1, 0), (1, 0), (0, 0)], constant_values=0.5)
    sheet = np.pad(np.vstack([np.hstack(row) for row in tiles]), [(0, 1), (0, 1), (0, 0)], "wrap")
    Image.fromarray(enlarge(255 * sheet, 1000)).save(out)


def row(label: str, samples: jax.Array) -> str:
    """Prints and returns a line of the table."""
    values = np.asarray(samples)[np.isfinite(samples)]
    line = f"{label},{values.mean():.4g},{values.std(ddof=1) / np.sqrt(len(values)):.2g}"
    print(line, flush=True)
    return line


def main(
    size: Literal["small", "full"] = "small",
    mode: str = "regular",
    seed: int = 100,
    episodes: int = 128,
    out: Path = Path("runs"),
) -> None:
    name, stem, preset = f"MiniPacman-{mode}", f"i2a-{size}-{mode}", PRESETS[size]
    config = resolve("i2a", name, preset=preset)
    env, key = config.make_env({}), jax.random.key(seed + 1)
    keys = jax.random.split(key, -(-episodes // AT_ONCE))
    frames = sum(stage.steps for stage in config.make_agent({}).stages(config.run.steps))
    common = {"preset": preset, "seed": seed, "log_every": frames // POINTS}
    folders = [out / f"{stem}-{seed}" / each for each in ("i2a", "a2c", "copy-model")]

    agent, state = trained(folders[0], "i2a", name, **common)
    shuffled = Shuffled(**vars(agent))
    intact = shuffled.replace(shuffled=False)
    rows = [
        row("return_i2a", returns(intact, state, env, keys)),
        row("return_i2a_shuffled", returns(shuffled, state, env, keys)),
        row("return_untrained", returns(intact, jaxrl.init(agent, env, key), env, keys)),
    ]
    figures, windows = jax.device_get(held_out(agent, state, env))
    rows += [row(label, x) for label, x in figures.items() if label.endswith("accuracy")]
    draw_imagination(agent, state, windows, IMAGES / f"{stem}-imagined.png")
    film(agent, state, env, FILMED, IMAGES / f"{stem}.gif")

    a2c = trained(folders[1], "a2c", name, steps=frames, **common)
    rows.append(row("return_a2c", returns(*a2c, env, keys)))
    copy = trained(folders[2], "i2a", name, copy_model=True, steps=frames, **common)
    rows.append(row("return_copy_model", returns(*copy, env, keys)))
    jaxrl.runs.plot(folders, IMAGES / f"{stem}.png")
    table = "\n".join(["figure,mean,standard_error", *rows, ""])
    (RESULTS / f"{stem}.csv").write_text(table)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
