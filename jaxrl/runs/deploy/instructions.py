"""The text beside an export: what its caller must do to get the behaviour that was trained."""

import os
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxrl.envs import wrappers
from jaxrl.envs.randomized import Randomized
from jaxrl.envs.suites import minigrid
from jaxrl.envs.suites.envpool import EnvpoolEnv
from jaxrl.types import PRIVILEGED, Env

_UNKNOWN = (
    "This file was exported without env=, so the environment's wrappers are not known here. Give "
    "observations exactly as the wrapped environment did in training, with frames stacked, and "
    "repeat each action as it did."
)


def instructions_path(out: str | os.PathLike[str]) -> Path:
    return Path(f"{os.fspath(out)}.txt")


def instructions(
    env: Env | None, applied: bool, privileged: tuple[str, ...], needs: str, example: list[str]
) -> str:
    """`needs` are the packages that the lines of `example` run with."""
    points = [_UNKNOWN]
    if env is not None:
        points = [x for layer in wrappers.layers(env)[::-1] for x in _points(layer, applied)]
        points = points or [
            "Call the policy on every step, with the environment's own observation."
        ]
    if privileged:
        points.append(f"Leave out of obs what only the critic saw: {', '.join(privileged)}.")
    style: Any = {"initial_indent": "- ", "subsequent_indent": "  ", "break_long_words": False}
    return "\n".join(
        [
            "To get the trained behaviour, from the environment towards the policy:",
            *(textwrap.fill(point, 100, break_on_hyphens=False, **style) for point in points),
            f"With only {needs} installed:",
            *(f"  {line}" for line in example),
            "",
        ]
    )


def _points(env: Env, applied: bool) -> Iterator[str]:
    """What one layer did to observations, actions or episodes."""
    match env:
        case wrappers.FrameStack() if applied:
            yield f"The file stacks {env.frames} frames in its memory. Give it only the newest."
        case wrappers.FrameStack():
            yield (
                f"frame_stack: join the last {env.frames} observations on their last axis, or an "
                "image's channels, oldest first; a scalar counts as a vector of one. At an "
                "episode's start, all are its first observation."
            )
        case wrappers.ActionRepeat() if applied:
            yield f"The file holds each action for {env.times} steps. Call it on every step."
        case wrappers.ActionRepeat():
            yield (
                f"action_repeat: take each action {env.times} times, or until the episode ends. "
                "Pass on only the last observation, and a label such as `completed` if any of the "
                "steps had it."
            )
        case wrappers.StickyActions():
            yield (
                f"To repeat the score (sticky_actions): with probability "
                f"{float(env.probability):g}, take the previous action again, except at first."
            )
        case wrappers.RandomStarts():
            yield (
                f"To repeat the score (random_starts): begin with 0 to {env.most} random actions, "
                "and mark the observation after them as first."
            )
        case wrappers.TimeLimit():
            yield f"To repeat the score (time_limit): end an episode after {env.steps} decisions."
        case Randomized():
            yield "To repeat the score (randomize): draw the run's options anew for each episode."
            if env.shown:
                yield (
                    "observe_randomized: an observation that is no dict goes into one, as "
                    f'"obs". The entry "{PRIVILEGED}" has the drawn values, ordered by name.'
                )
        case wrappers.TransformReward() | wrappers.TerminalLimit() | wrappers.ImageLayout():
            pass  # they change only what is learned from
        case wrappers.EnvWrapper():
            yield f"Do what your wrapper {type(env).__name__} does. The file does not."
        case _:
            yield from _adapter_points(env)


def _adapter_points(env: Env) -> Iterator[str]:
    if isinstance(env, EnvpoolEnv):
        yield from _envpool_points(env)
    if env.spec.action_mask:
        yield (
            'If observations have an entry "action_mask", take it out. Pass that, or the mask that '
            "the environment gives elsewhere, as action_mask, flat and with its parts side by side."
        )
    if names := env.spec.constants.get("agent_names"):
        yield f"The agent axis has, in this order: {', '.join(names)}. `alive` tells who plays."
    if env.spec.constants.get("padded"):
        yield (
            "Where the agents' observations differ, flatten each to floats, with discrete entries "
            "one-hot and bytes over 255, and pad it with zeros. Where their actions differ, mask "
            "the choices that an agent lacks, drop the entries that it lacks, and clip the rest."
        )


def _envpool_points(env: EnvpoolEnv) -> Iterator[str]:
    options = "".join(f", {name}={value!r}" for name, value in env.config)
    yield f"Observations are those of envpool.make_gymnasium({env.task!r}{options})."
    if env.family.name == "Atari":
        import envpool

        yield _atari(envpool.make_spec(env.task, **dict(env.config)).config)
    if env.family.channels_first:
        yield "Move envpool's channels to the end: np.moveaxis(obs, 1, -1)."
    if env.family.name == "MiniGrid":
        yield (
            'Turn the three codes of each cell in "image" into one-hot vectors of 11, 6 and 3, and '
            'join them. Turn "mission" into its words in lower case, and those into their places '
            f"in {list(minigrid.VOCABULARY)}, with 1 for any other word and 0 as padding."
        )


def _atari(config: Any) -> str:
    colour = "grey" if config.gray_scale else "RGB"
    resizing = "area" if config.use_inter_area_resize else "bilinear"
    actions = "all 18" if config.full_action_space else "the game's minimal set"
    episode = "Each life is an episode, which" if config.episodic_life else "A game"
    return (
        f"With another Atari emulator: actions count in {actions}, and each lasts "
        f"{config.frame_skip} frames; repeat_action_probability is "
        f"{config.repeat_action_probability:g}. Take the pixelwise maximum of the last two frames "
        f"in {colour}, and resize it ({resizing}) to {config.img_height} rows and "
        f"{config.img_width} columns of bytes. Stack the last {config.stack_num}, oldest first. "
        f"{episode} begins with up to {config.noop_max} no-ops"
        + (", and then FIRE if the game has it." if config.use_fire_reset else ".")
    )


def jax_example(exported: jax.export.Exported, path: str) -> list[str]:
    """Code that runs as it stands, and so shows each input's shape and type."""
    (obs, memory, first, _), others = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    keywords = "".join(f", {name}={name}" for name in others)
    return [
        "import jax, numpy as np",
        f"policy = jax.export.deserialize(bytearray(open({path!r}, 'rb').read()))",
        "batch = 1",
        f"obs = {_arrays(obs, 'zeros')}",
        f"memory = {_arrays(memory, 'zeros')}  # pass the result back in",
        f"first = {_arrays(first, 'ones')}  # true on an episode's first observation",
        "seed = np.uint32(0)  # a new one for each step",
        *(f"{name} = {_arrays(x, 'ones')}" for name, x in others.items()),
        f"action, memory = policy.call(obs, memory, first, seed{keywords})",
    ]


def onnx_example(inputs: dict[str, Any], outputs: list[str], path: str) -> list[str]:
    """The same for an ONNX file. `inputs` are one environment's shapes, by name."""
    notes = {"first": "  # true on an episode's first observation"}
    fills = {name: "zeros" if name.startswith(("obs", "memory")) else "ones" for name in inputs}
    shapes = {name: ", ".join(["batch", *map(str, x.shape)]) for name, x in inputs.items()}
    return [
        "import numpy as np, onnxruntime",
        f"session = onnxruntime.InferenceSession({path!r})",
        "batch = 1",
        "inputs = {",
        *(
            f"    {name!r}: np.{fills[name]}([{shapes[name]}], '{x.dtype}'),{notes.get(name, '')}"
            for name, x in inputs.items()
        ),
        "}",
        f"names = {outputs!r}",
        "outputs = dict(zip(names, session.run(names, inputs)))",
        "inputs['memory'] = outputs['next_memory']  # for the next step",
    ]


class _Code(str):
    """Text that a container shows without quotes."""

    __repr__ = str.__str__


def _arrays(shapes: Any, fill: str) -> str:
    return repr(jax.tree.map(lambda x: _Code(f"np.{fill}({x.shape}, '{x.dtype}')"), shapes))
