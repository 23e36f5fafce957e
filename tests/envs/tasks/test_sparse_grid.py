import jax
import numpy as np

import jaxrl

UP, RIGHT, DOWN, LEFT = range(4)


def walk(env, actions):
    """The final state, and the rows after each action."""

    def play(actions, key):
        draws = actions, jax.random.split(key, len(actions))
        return jax.lax.scan(lambda s, x: env.step(s, *x, 0.0), env.reset(key, 0.0)[0], draws)

    return jax.device_get(jax.jit(play)(np.array(actions), jax.random.key(0)))


def test_a_shortest_path_is_paid_on_its_last_allowed_step():
    _, rows = walk(jaxrl.make_env("SparseGrid"), [RIGHT, DOWN] * 11)
    for flags in (rows.reward, rows.last, rows.terminated):
        assert flags.tolist() == [0] * 21 + [1]
    assert rows.obs.argmax(1)[[0, 1, -1]].tolist() == [1, 13, 143]
    assert (rows.obs.sum(1) == 1).all()


def test_walls_block_and_the_limit_is_no_true_ending():
    _, rows = walk(jaxrl.make_env("SparseGrid", size=3, max_steps=5), [UP, LEFT, *[RIGHT] * 3])
    assert rows.obs.argmax(1).tolist() == [0, 0, 1, 2, 2]
    assert rows.last.tolist() == [0, 0, 0, 0, 1]
    assert not rows.terminated.any() and not rows.reward.any()


def test_noise_is_fresh_on_every_step():
    env = jaxrl.make_env("SparseGrid", size=3, noise=4)
    _, rows = walk(env, [UP] * 3)
    assert env.spec.obs.shape == rows.obs.shape[1:] == (13,)
    assert (rows.obs[:, :9] == np.eye(9)[0]).all()
    assert len(np.unique(rows.obs[:, 9:])) == 12


def test_the_picture_follows_the_walker():
    env = jaxrl.make_env("SparseGrid", size=4)
    right, down = (env.render(walk(env, [action])[0]) for action in (RIGHT, DOWN))
    assert right.shape == (320, 320, 3) and right.dtype == np.uint8
    assert np.argwhere((right != down).any(-1)[::80, ::80]).tolist() == [[0, 1], [1, 0]]
