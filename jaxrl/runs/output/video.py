"""Records one episode as a GIF."""

import io
import itertools
import os
from pathlib import Path

import jax
import numpy as np

from jaxrl.errors import BadInput
from jaxrl.runs.store.folder import write_whole
from jaxrl.training.evaluation import watch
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
    """Records one episode as a GIF of the frames that `env.render` draws.

    At most the first `max_length` steps are recorded.
    """
    from PIL import Image

    if Path(out).suffix.lower() != ".gif":
        raise BadInput(f"A video is written as a GIF, so end {out} in .gif.")
    rows = itertools.islice(watch(agent, state, env, key, greedy), max(max_length, 0) + 1)
    # Each frame is reduced to a GIF's 256 colours at once, which takes a quarter of the memory.
    frames = [Image.fromarray(env.render(*row)).quantize() for row in rows]
    duration = int(np.clip(1000 * _SHORTEST_SECONDS / len(frames), 40, 300))
    data = io.BytesIO()
    frames[0].save(data, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)
    write_whole(Path(out), data.getvalue())
