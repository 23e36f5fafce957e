"""I2A against the copy model and A2C on MiniPacman: the figures of docs/agents/i2a.md.

All get the same number of frames, counting those of I2A's earlier stages. It trains only the seeds
that experiments/results/i2a-SIZE.csv lacks, and resumes a run that was stopped.
"""

import dataclasses
from pathlib import Path
from typing import Any, Literal, get_args

import jax
import numpy as np
import tyro
from films import film
from PIL import Image
from tables import IMAGES
from trials import Trials

import jaxrl
from jaxrl import presets
from jaxrl.agents import I2A
from jaxrl.agents.i2a.model_fitting import with_past
from jaxrl.envs.drawing import enlarge
from jaxrl.envs.tasks.minipacman import Mode
from jaxrl.runs.config.layers import resolve
from jaxrl.runs.output.plotting import draw
from jaxrl.training.loop import collect
from jaxrl.types import Env, TrainState

Player = Literal["i2a", "copy-model", "a2c", "oracle"]
PRESETS = {"small": "small", "full": None}
EPISODES, LOGGED, FILMED = 64, 30, 2
SHOWN = 8  # frames in the picture
ACCURACIES = [f"{who}{sprite}_accuracy" for sprite in ("player", "ghost") for who in ("", "copy_")]


@dataclasses.dataclass
class Options:
    modes: tuple[Mode, ...] = ("regular", "avoid", "hunt", "ambush", "rush")
    players: tuple[Player, ...] = ("i2a", "copy-model", "a2c")
    """The oracle is I2A with the true simulator as its model."""
    seeds: int = 5
    """How many each mode and player should have. 0 only reports."""
    size: Literal["small", "full"] = "small"
    pictures: bool = False
    """Also film I2A's first seed in each mode, and draw what its model imagines."""
    runs: Path = Path("runs/i2a")
    """Where the run folders go."""


def main(options: Options) -> None:
    stem = f"i2a-{options.size}"
    trials = Trials(stem, options.runs / options.size, ("episode_return", *ACCURACIES))
    for mode in options.modes:
        name = f"MiniPacman-{mode}"
        for player in options.players:
            trials.fill(name, player, options.seeds, **settings(name, player, options.size))
        players = [each for each in get_args(Player) if trials.rows(name, each)]
        trials.report(name, players, "return", "level", *ACCURACIES, "cpu_seconds")
        if curves := {each: trials.curves(name, each, "episode_return") for each in players}:
            draw(curves, "episode_return", IMAGES / f"{stem}-{mode}.png")
        if options.pictures:
            folder = trials.folder(name, "i2a")
            (agent, state), env = jaxrl.load(folder), jaxrl.runs.load_env(folder)
            draw_imagination(agent, state, env, IMAGES / f"{stem}-{mode}-imagined.png")
            film(agent, state, env, FILMED, IMAGES / f"{stem}-{mode}.gif")


def settings(name: str, player: str, size: str) -> dict[str, Any]:
    config = resolve("i2a", name, preset=PRESETS[size])
    frames = sum(stage.steps for stage in config.make_agent({}).stages(config.run.steps))
    players = {
        "i2a": {"agent": "i2a"},
        "copy-model": {"agent": "i2a", "copy_model": True, "steps": frames},
        "a2c": {"agent": "a2c", "steps": frames},
    }
    run = {"devices": 1, "eval_episodes": EPISODES, "tensorboard": False}
    own = oracle(name, size) if player == "oracle" else players[player] | {"preset": PRESETS[size]}
    return own | run | {"log_every": frames // LOGGED}


def oracle(name: str, size: str) -> dict[str, Any]:
    """Presets go by the environment's name, so a subclass of it is handed their settings."""
    unasked, named = presets.layers("i2a", [name], PRESETS[size])
    own = {key: value for layer in unasked + named for key, value in layer.items()}
    return own | {
        "agent": "i2a_oracle:Oracle",
        "source": "i2a_oracle:OpenPacman",
        "env_options": own.get("env_options", {}) | {"mode": name.partition("-")[2]},
        "late_model_learning_rate": None,  # the learned model is never asked
    }


def draw_imagination(agent: I2A, state: TrainState, env: Env, out: Path) -> None:
    """Real frames above those that the model imagines from the first, given the same actions."""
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
    Image.fromarray(enlarge(255 * sheet, 1000)).save(out)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
