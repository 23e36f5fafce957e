"""One episode as a GIF."""

import io
import os
from pathlib import Path

import jax
import numpy as np

from jaxrl.errors import BadInput
from jaxrl.runs.folder import write_whole
from jaxrl.training.evaluation import begin, check_playable, proceed
from jaxrl.training.keys import pack, unpack
from jaxrl.types import Agent, Env, TrainState

_SHORTEST_SECONDS = 3  # a brief episode is slowed down to last this long


def record(
    agent: Agent,
    state: TrainState,
    env: Env,
    key: jax.Array,
    out: str | os.PathLike[str],
    *,
    greedy: bool = False,
    max_length: int = 1000,
) -> None:
    """Plays one episode, or its first `max_length` steps, and writes what `env.render` draws."""
    from PIL import Image

    if Path(out).suffix.lower() != ".gif":
        raise BadInput(f"A video is written as a GIF, so end {out} in .gif.")
    check_playable(agent, state.agent, env, 1)
    games = begin(agent, env, key, 1, None if env.on_host else state.actors.env_state)
    step = proceed if env.on_host else jax.jit(proceed, static_argnums=5)
    frames, extras = [], None
    while True:
        shown = unpack(jax.tree.map(lambda x: np.asarray(x)[0], pack((games.play[0], extras))))
        # Reduced to a GIF's 256 colours at once, frames take a quarter of the memory.
        frames.append(Image.fromarray(env.render(*shown)).quantize())
        if games.over[0] or len(frames) > max_length:
            break
        games, _, extras = step(agent, state.agent, env, games, key, greedy)
    duration = int(np.clip(1000 * _SHORTEST_SECONDS / len(frames), 40, 300))
    data = io.BytesIO()
    frames[0].save(data, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)
    write_whole(Path(out), data.getvalue())
