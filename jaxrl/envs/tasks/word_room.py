"""WordRoom: a first-person room in which an instruction names the object to walk to.

It stands in for the DeepMind Lab levels of Hermann et al. 2017 (arXiv:1706.06551).
"""

import functools
import itertools
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl.envs.drawing import enlarge
from jaxrl.errors import BadInput
from jaxrl.settings import static, traced
from jaxrl.spaces import Box, Discrete, MultiDiscrete
from jaxrl.types import Env, PyTree, Spec, TimeStep

COLOURS = {
    "red": (1, 0, 0),
    "green": (0, 0.8, 0),
    "blue": (0, 0, 1),
    "yellow": (1, 1, 0),
    "purple": (0.7, 0, 0.9),
    "cyan": (0, 0.9, 0.9),
}
SHAPES = ("ball", "box", "cone", "cross", "ring")
VOCABULARY = ("", *COLOURS, *SHAPES)

_SIDE, _MARGIN, _REACH, _MAX_STEPS = 6.0, 0.3, 0.5, 60
_OBJECT_X, _OBJECT_Y = {2: (2.1, 3.9), 4: (1.2, 2.4, 3.6, 4.8)}, 4.0
_STRIDE, _TURN = 0.4, math.radians(15)
_EYE, _WALL_HEIGHT = 0.5, 1.5
_FLOOR, _SKY, _WALLS = 0.15, 0.85, (0.35, 0.45, 0.55, 0.65)  # greys; west, east, south, north

Thing = tuple[int, int]  # a colour and a shape
Scene = tuple[Thing, ...]


class Room(NamedTuple):
    """The state of an episode. Of the K objects, the first is the target."""

    position: Array  # [2]
    heading: Array  # []; clockwise from north
    things: Array  # [K, 2]; colour and shape
    places: Array  # [K, 2]
    mission: Array  # [2]; word ids
    time: Array  # []


class WordRoom(Env):
    """Walk to the object that an instruction such as "green ball" names."""

    objects: int = static(2, "The number of objects in the room: 2 or 4.", low=2, high=4)
    words: Literal["both", "colour", "shape"] = static(
        "both", "Which properties of the target the instruction names."
    )
    split: Literal["train", "held-out"] = static(
        "train",
        "With held-out, the target is one of six colour-shape pairs that training never shows.",
    )
    swap_instruction: bool = static(
        False, "Give the instruction of another episode, as a control experiment."
    )
    size: int = static(32, "The side length of the image, in pixels.", low=16, high=512)
    wrong_reward: float = traced(
        -0.2, "The reward for touching an object other than the target.", high=0
    )

    @property
    def spec(self) -> Spec:
        if self.objects not in _OBJECT_X:
            raise BadInput(f"objects is {self.objects}, but must be 2 or 4.")
        obs = {
            "image": Box((self.size, self.size, 3), np.uint8, 0, 255),
            "mission": MultiDiscrete((len(VOCABULARY),) * 2),
        }
        return Spec(obs, Discrete(6), constants={"vocabulary": VOCABULARY})

    def reset(self, key: Array, progress: ArrayLike) -> tuple[Room, TimeStep]:
        draws = jax.random.uniform(key, (4 + self.objects,))
        scenes, chances = _scenes(self.objects, self.words, self.split)
        drawn = (draws[:2, None] >= chances.cumsum()[:-1]).sum(-1)
        things, others = jnp.asarray(scenes)[drawn]
        x = jnp.array(_OBJECT_X[self.objects])[jnp.argsort(draws[4:])]
        room = Room(
            position=jnp.stack([_SIDE / 2 + 0.3 * (2 * draws[2] - 1), 1.0]),
            heading=math.radians(10) * (2 * draws[3] - 1),
            things=things,
            places=jnp.stack([x, jnp.full_like(x, _OBJECT_Y)], -1),
            mission=self._name((others if self.swap_instruction else things)[0]),
            time=jnp.zeros((), jnp.int32),
        )
        stats = {"success": jnp.array(False), "touched": jnp.array(False)}
        return room, TimeStep.start(self._observe(room), stats=stats)

    def step(
        self, state: Room, action: Array, key: Array, progress: ArrayLike
    ) -> tuple[Room, TimeStep]:
        """The actions are forward, back, left, right, turn left and turn right."""

        def sign(positive: int, negative: int) -> Array:
            return (action == positive).astype(jnp.float32) - (action == negative)

        ahead, right = _axes(state.heading)
        position = state.position + _STRIDE * (sign(0, 1) * ahead + sign(3, 2) * right)
        room = state._replace(
            position=jnp.clip(position, _MARGIN, _SIDE - _MARGIN),
            heading=state.heading + _TURN * sign(5, 4),
            time=state.time + 1,
        )
        near = ((room.places - room.position) ** 2).sum(-1) <= _REACH**2
        success, touched = near[0], near.any()
        reward = jnp.where(success, 1.0, jnp.where(touched, self.wrong_reward, 0.0))
        stats = {"success": success, "touched": touched}
        obs = self._observe(room)
        return room, TimeStep.after(obs, reward, touched, room.time >= _MAX_STEPS, stats=stats)

    def render(self, state: Room, extras: PyTree = None) -> np.ndarray:
        """Draws the agent's view, with the instruction below it."""
        from PIL import Image, ImageDraw

        picture = enlarge(np.asarray(_view(state, self.size)))
        canvas = Image.fromarray(np.pad(picture, [(0, 40), (0, 0), (0, 0)], constant_values=255))
        text = " ".join(VOCABULARY[word] for word in state.mission if word)
        centre = len(picture) / 2, len(picture) + 20
        ImageDraw.Draw(canvas).text(centre, text, "black", anchor="mm", font_size=24)
        return np.asarray(canvas)

    def _name(self, thing: Array) -> Array:
        colour, shape = 1 + thing[0], 1 + len(COLOURS) + thing[1]
        said = {"both": (colour, shape), "colour": (colour, 0), "shape": (shape, 0)}
        return jnp.array(said[self.words], jnp.int32)

    def _observe(self, room: Room) -> dict[str, Array]:
        return {"image": _view(room, self.size), "mission": room.mission}


def _held_out(thing: Thing) -> bool:
    return thing[1] == thing[0] % len(SHAPES)


@functools.cache
def _scenes(objects: int, words: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns all scenes as [N, K, 2], and their probabilities as [N].

    A scene is listed once for each possible target, and the target comes first. In training, every
    object of a scene is the target equally often, so the image gives no hint.
    """
    things = list(itertools.product(range(len(COLOURS)), range(len(SHAPES))))
    pools: dict[object, list[Scene]] = {}  # each is drawn from equally often
    for scene in itertools.combinations(things, objects):
        colours, shapes = (len(set(values)) for values in zip(*scene, strict=True))
        fits = {
            "both": colours * shapes == objects and max(colours, shapes) == 2,
            "colour": colours == objects,
            "shape": shapes == objects,
        }
        if not fits[words] or (split == "train" and any(map(_held_out, scene))):
            continue
        for i, target in enumerate(scene):
            if split == "train" or _held_out(target):
                pool = words == "both" and colours, split == "held-out" and target
                pools.setdefault(pool, []).append((target, *scene[:i], *scene[i + 1 :]))
    chances = [1 / (len(pools) * len(pool)) for pool in pools.values() for _ in pool]
    return np.concatenate(list(pools.values())).astype(np.int32), np.array(chances)


def _axes(heading: Array) -> tuple[Array, Array]:
    """The unit vectors ahead and to the right."""
    sin, cos = jnp.sin(heading), jnp.cos(heading)
    return jnp.stack([sin, cos]), jnp.stack([cos, -sin])


@functools.partial(jax.jit, static_argnums=1)
def _view(room: Room, size: int) -> Array:
    """Renders the agent's view as [size, size, 3] uint8.

    All geometry is computed for whole rows or columns, so each pixel needs only comparisons.
    """
    across = (jnp.arange(size) - (size - 1) / 2) / (2 * size / 3)
    up = -across
    ahead, right = _axes(room.heading)

    rays = ahead[:, None] + right[:, None] * across  # [2, columns]
    gaps = jnp.where(rays > 0, _SIDE - room.position[:, None], room.position[:, None])
    to_x, to_y = gaps / jnp.abs(rays)
    wall = jnp.where(to_x < to_y, rays[0] > 0, 2 + (rays[1] > 0))
    height = _EYE + up[:, None] * jnp.minimum(to_x, to_y)
    floor, sky, *walls = _packed([(grey,) * 3 for grey in (_FLOOR, _SKY, *_WALLS)])
    pixels = jnp.where(height > _WALL_HEIGHT, sky, jnp.array(walls)[wall])
    pixels = jnp.where(height < 0, floor, pixels)

    offsets = room.places - room.position
    depths, sideways = (offsets * ahead).sum(-1), (offsets * right).sum(-1)
    u = jnp.abs(2 * (across * depths[:, None] - sideways[:, None]))  # [K, columns]
    inner, outer = _outlines(room.things[:, 1:], 2 * up * depths[:, None])  # [K, rows]
    outer = jnp.where(depths[:, None] > 0.1, outer, -1)
    colours = jnp.asarray(_packed(list(COLOURS.values())))[room.things[:, 0]]
    nearest = jnp.full((size, size), jnp.inf)
    for k, depth in enumerate(depths):
        shown = (inner[k, :, None] <= u[k]) & (u[k] <= outer[k, :, None]) & (depth < nearest)
        pixels, nearest = jnp.where(shown, colours[k], pixels), jnp.where(shown, depth, nearest)
    return jax.lax.bitcast_convert_type(pixels, jnp.uint8)[..., :3]


def _outlines(shape: Array, v: Array) -> tuple[Array, Array]:
    """At height v, a shape covers inner <= |u| <= outer. It spans -1 to 1 both ways."""
    circle = jnp.sqrt(jnp.maximum(1 - v**2, 0))
    widths = {
        "ball": circle,
        "box": jnp.where(jnp.abs(v) <= 0.8, 0.8, -1),
        "cone": (1 - v) / 2,
        "cross": jnp.where(jnp.abs(v) <= 0.3, 1, 0.3),
        "ring": circle,
    }
    outer = jnp.full_like(v, -1)
    for index, name in enumerate(SHAPES):
        outer = jnp.where((shape == index) & (jnp.abs(v) <= 1), widths[name], outer)
    hole = jnp.sqrt(jnp.maximum(0.36 - v**2, 0))
    return jnp.where(shape == SHAPES.index("ring"), hole, 0), outer


def _packed(colours: list[tuple[float, ...]]) -> np.ndarray:
    """Packs each colour into a uint32, so that a pixel is chosen once and not for each channel."""
    channels = np.pad(np.round(255 * np.array(colours)), [(0, 0), (0, 1)])
    return channels.astype(np.uint8).view(np.uint32)[:, 0]
