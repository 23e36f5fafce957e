"""Several episodes as one GIF."""

import tempfile
from pathlib import Path

import jax
from PIL import Image, ImageSequence

import jaxrl
from jaxrl.types import Agent, Env, TrainState

LONGEST = 100  # steps of an episode


def film(agent: Agent, state: TrainState, env: Env, episodes: int, out: Path) -> None:
    frames = []
    with tempfile.TemporaryDirectory() as folder:
        for episode in range(episodes):
            path, key = Path(folder, f"{episode}.gif"), jax.random.key(episode)
            jaxrl.runs.record(agent, state, env, key, path, max_length=LONGEST)
            with Image.open(path) as gif:
                frames += [frame.convert("RGB") for frame in ImageSequence.Iterator(gif)]
    frames[0].save(out, save_all=True, append_images=frames[1:], duration=200, loop=0)
