import jax
import numpy as np

import jaxrl
from jaxrl.envs.tasks.key_door import State

ENV = jaxrl.make_env("KeyDoor")
KEYS = jax.random.split(jax.random.key(0), 4000)
START = State(np.array([2, 4]), np.array([1, 4]), np.array([2, 7]), np.False_, np.int32(0))
reset = jax.jit(jax.vmap(lambda key: ENV.reset(key, 1.0)))


@jax.jit
def play(state, actions):
    def step(state, action):
        state, row = ENV.step(state, action, KEYS[0], 1.0)
        return state, (state, row)

    return jax.lax.scan(step, state, actions)[1]


def played(moves):
    return jax.device_get(play(START, np.resize(["udlr".index(move) for move in moves], 100)))


def test_the_door_opens_only_with_the_key_and_the_goal_ends_the_episode():
    states, rows = played("rurdrurr")
    path = [(2, 4), (1, 4), (1, 4), (2, 4), (2, 5), (2, 5), (2, 6), (2, 7)]
    np.testing.assert_array_equal(states.agent[:8], path)
    for flags in (rows.reward, rows.terminated, rows.last, rows.stats["success"]):
        np.testing.assert_array_equal(flags[:8], np.arange(8) == 7)
    assert rows.obs.shape[1:] == ENV.spec.obs.shape == (106,)
    assert np.flatnonzero(rows.obs[0]).tolist() == [26, 55 + 9, 80 + 11]
    assert np.flatnonzero(rows.obs[1]).tolist() == [15, 80 + 11, 105]


def test_the_edge_blocks_and_the_limit_truncates():
    states, rows = played("ld")
    assert states.agent[-1].tolist() == [4, 0]
    assert np.flatnonzero(rows.last).tolist() == [99] and not rows.terminated.any()


def test_starts_cover_their_rooms_and_never_lie_on_the_key():
    states, _ = jax.device_get(reset(KEYS))
    assert (states.agent != states.key).any(1).all()
    for cells, left in ((states.agent, 0), (states.key, 0), (states.goal, 6)):
        assert set(map(tuple, cells)) == {(r, left + c) for r, c in np.ndindex(5, 5)}


def test_random_play_rarely_wins():
    actions = np.random.default_rng(0).integers(4, size=(len(KEYS), 100))
    _, rows = jax.vmap(play)(reset(KEYS)[0], actions)
    assert abs(np.any(rows.terminated, 1).mean() - 0.074) < 0.015


def test_a_picture_shows_every_part_of_the_state():
    moved = [START._replace(**{name: np.array([0, 0])}) for name in ("agent", "key", "goal")]
    pictures = [ENV.render(state) for state in (START, START._replace(has_key=True), *moved)]
    assert pictures[0].dtype == np.uint8 and pictures[0].shape[2] == 3
    assert len({picture.tobytes() for picture in pictures}) == 5
