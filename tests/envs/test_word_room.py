import functools
import math

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.envs.tasks.word_room import COLOURS, VOCABULARY, Room, WordRoom, _scenes
from jaxrl.errors import BadInput

KEY = jax.random.PRNGKey(0)
FORWARD, BACK, LEFT, RIGHT, TURN_LEFT, TURN_RIGHT = range(6)
step = jax.jit(lambda env, room, action: env.step(room, action, KEY, 1.0))


@functools.cache
def starts(**options):
    env = WordRoom(size=16, **options)
    reset = jax.jit(lambda: jax.vmap(lambda k: env.reset(k, 0.0))(jax.random.split(KEY, 2000)))
    return jax.device_get(reset())


def room(x=3.0, y=1.0, heading=0.0, time=0, things=((1, 0), (1, 2)), places=((2.1, 4), (3.9, 4))):
    position, places = np.float32([x, y]), np.float32(places)
    mission = np.int32([2, 7])
    return Room(position, np.float32(heading), np.int32(things), places, mission, np.int32(time))


def held_out(things):
    return things[..., 1] == things[..., 0] % 5


@pytest.mark.parametrize("objects", [2, 4])
@pytest.mark.parametrize("words", ["both", "colour", "shape"])
def test_training_hides_the_held_out_pairs_and_the_picture_gives_no_hint(objects, words):
    scenes, chances = _scenes(objects, words, "train")
    assert chances.sum() == pytest.approx(1)
    assert not held_out(scenes).any() and len(np.unique(scenes[:, 0], axis=0)) == 24
    named = {"both": [0, 1], "colour": [0], "shape": [1]}[words]
    assert (scenes[:, 1:, named] != scenes[:, :1, named]).any(-1).all()
    by_picture = {}
    for scene, chance in zip(scenes.tolist(), chances, strict=True):
        by_picture.setdefault(frozenset(map(tuple, scene)), []).append(chance)
    assert all(each == [each[0]] * objects for each in by_picture.values())
    if (objects, words) == (4, "both"):
        assert len(by_picture) == 48


@pytest.mark.parametrize("split", ["train", "held-out"])
def test_one_word_alone_gives_three_quarters_or_a_half(split):
    for objects, best in ((2, 0.75), (4, 0.5)):
        scenes, chances = _scenes(objects, "both", split)
        matching = (scenes == scenes[:, :1]).sum(1)
        np.testing.assert_allclose(chances @ (1 / matching), best)


def test_episodes_start_as_described():
    rooms, rows = starts(split="held-out")
    targets, counts = np.unique(rooms.things[:, 0], axis=0, return_counts=True)
    assert len(targets) == 6 and held_out(targets).all()
    np.testing.assert_allclose(counts, 2000 / 6, rtol=0.2)
    np.testing.assert_array_equal(rows.obs["mission"], rooms.things[:, 0] + [1, 7])
    assert len(VOCABULARY) == 12 and (VOCABULARY[2], VOCABULARY[7]) == ("green", "ball")
    np.testing.assert_allclose(np.sort(rooms.places, 1) - [[2.1, 4], [3.9, 4]], 0, atol=1e-6)
    assert np.mean(rooms.places[:, 0, 0] < 3) == pytest.approx(0.5, abs=0.05)
    pose = np.c_[rooms.position, np.degrees(rooms.heading)]
    np.testing.assert_allclose([pose.min(0), pose.max(0)], [[2.7, 1, -10], [3.3, 1, 10]], 0.01)


def test_a_swapped_instruction_is_independent_of_the_scene():
    rooms, rows = starts(swap_instruction=True, words="shape", objects=4)
    shapes, padding = rows.obs["mission"].T
    assert not padding.any()
    np.testing.assert_allclose(
        (shapes[:, None] - 7 == rooms.things[..., 1]).mean(0), 0.2, atol=0.04
    )


@pytest.mark.parametrize(
    ("action", "pose"),
    [
        (FORWARD, (3.4, 0.5, 90)),
        (BACK, (2.6, 0.5, 90)),
        (LEFT, (3, 0.9, 90)),
        (RIGHT, (3, 0.3, 90)),
        (TURN_LEFT, (3, 0.5, 75)),
        (TURN_RIGHT, (3, 0.5, 105)),
    ],
)
def test_moves_when_facing_east_beside_a_wall(action, pose):
    moved, _ = step(WordRoom(), room(y=0.5, heading=math.pi / 2), action)
    np.testing.assert_allclose([*moved.position, math.degrees(moved.heading)], pose, 1e-5)


@pytest.mark.parametrize(
    ("start", "outcome"),
    [
        (room(2.1, 3.11), (1, True, True, True, True)),
        (room(3.9, 3.11), (-0.7, True, True, False, True)),
        (room(2.1, 3.09, time=58), (0, False, False, False, False)),
        (room(time=59), (0, True, False, False, False)),
    ],
)
def test_touching_or_the_time_limit_ends_an_episode(start, outcome):
    row = jax.device_get(step(WordRoom(wrong_reward=-0.7), start, FORWARD)[1])
    found = row.reward, row.last, row.terminated, row.stats["success"], row.stats["touched"]
    np.testing.assert_allclose(found, outcome)


def traced_pixel(room, i, j):
    x, y = (j - 15.5) / (64 / 3), (15.5 - i) / (64 / 3)
    sin, cos = math.sin(room.heading), math.cos(room.heading)
    ahead, right = np.array([sin, cos]), np.array([cos, -sin])
    offsets = room.places - room.position
    for k in np.argsort(offsets @ ahead):
        z, (colour, shape) = offsets[k] @ ahead, room.things[k]
        u, v = abs(2 * (x * z - offsets[k] @ right)), 2 * y * z
        inside = [
            u**2 + v**2 <= 1,
            max(u, abs(v)) <= 0.8,
            u <= (1 - v) / 2,
            min(u, abs(v)) <= 0.3,
            0.36 <= u**2 + v**2 <= 1,
        ]
        if z > 0.1 and max(u, abs(v)) <= 1 and inside[shape]:
            return list(COLOURS.values())[colour]
    ray = ahead + x * right
    walls = [(side - room.position[axis]) / ray[axis] for axis in (0, 1) for side in (0, 6)]
    z, grey = min((z, g) for z, g in zip(walls, (0.35, 0.45, 0.55, 0.65), strict=True) if z > 0)
    return (0.15 if 0.5 + y * z < 0 else 0.85 if 0.5 + y * z > 1.5 else grey,) * 3


@pytest.mark.parametrize(
    "start",
    [
        room(3.1, 2.3, 0.2, things=((0, 0), (1, 1))),
        room(0.9, 3.8, 1.7, things=((2, 4), (3, 2))),
        room(5.2, 4.1, -1.4, things=((4, 1), (5, 3))),
        room(3.0, 3.9, 2.4, things=((0, 0), (5, 2))),
    ],
)
def test_the_picture_equals_a_ray_traced_for_each_pixel(start):
    seen, row = jax.device_get(step(WordRoom(), start, TURN_LEFT))
    expected = np.array([[traced_pixel(seen, i, j) for j in range(32)] for i in range(32)])
    np.testing.assert_array_equal(row.obs["image"], np.round(255 * expected))
    assert np.ptp(expected, axis=-1).any()


def test_a_video_frame_shows_the_view_above_the_instruction():
    seen, row = jax.device_get(step(WordRoom(), room(), BACK))
    frame, other = (WordRoom().render(r) for r in (seen, seen._replace(mission=np.int32([1, 0]))))
    np.testing.assert_array_equal(frame[:320:10, ::10], row.obs["image"])
    assert (frame[320:] != other[320:]).any()


def test_three_objects_are_refused():
    with pytest.raises(BadInput, match="must be 2 or 4"):
        _ = jaxrl.make_env("WordRoom", objects=3).spec
