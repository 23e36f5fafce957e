import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.errors import BadInput
from jaxrl.learning.replay import Replay
from jaxrl.spaces import Box, Discrete
from jaxrl.types import Spec, TimeStep, Trajectory

T, B, CAPACITY, LENGTH, COUNT = 7, 4, 30, 3, 2000
SPEC = Spec(Box((2,), np.int32), Discrete(1000))
KEY = jax.random.PRNGKey(0)
add = jax.jit(Replay.add)
sample = jax.jit(lambda replay: replay.sample(KEY, COUNT, LENGTH, None))
sample_skewed = jax.jit(lambda replay: replay.sample_skewed(KEY, COUNT, LENGTH, None))


def history():
    """[100, B] rows that observe their own time and environment. Rewards are 1 in 10."""
    time, env = np.mgrid[:100, :B]
    last = np.random.default_rng(0).random(time.shape) < 0.15
    first = np.roll(last, 1, 0) | (time == 0)
    last &= ~first
    first = np.roll(last, 1, 0) | (time == 0)
    reward = np.where(first | ((time + env) % 10 > 0), 0, (-1.0) ** env).astype(np.float32)
    return TimeStep(np.stack([time, env], -1), first, last, reward, last & (time % 2 == 0))


def window(steps, index):
    rows = jax.tree.map(lambda x: x[index * T : (index + 1) * T + 1], steps)
    time = rows.obs[:-1, :, 0]
    return Trajectory(rows, time + 100, time + 0.5, None, None, None, {})


def filled(steps, windows):
    empty = Replay.create(SPEC, B, CAPACITY, np.zeros((), np.float32))
    return functools.reduce(add, [window(steps, index) for index in range(windows)], empty)


@pytest.mark.parametrize("windows", [1, 4, 11])
def test_windows_are_stored_rows_up_to_the_episodes_end_or_the_newest_row(windows):
    steps, newest = history(), windows * T - 1
    drawn = jax.device_get(sample(filled(steps, windows)))
    start, env = drawn.steps.obs[0].T
    time = [start]
    for _ in range(LENGTH):
        time.append(time[-1] + ~(steps.last[time[-1], env] | (time[-1] == newest)))
    time = np.array(time)
    expected = jax.tree.map(lambda x: x[time, env], steps)
    chex.assert_trees_all_equal(drawn.steps.replace(last=None), expected.replace(last=None))
    np.testing.assert_array_equal(drawn.valid, np.diff(time, axis=0) == 1)
    np.testing.assert_array_equal(drawn.action, time[:-1] + 100)
    np.testing.assert_array_equal(drawn.extras, time[:-1] + 0.5)
    assert not (drawn.after.first & drawn.valid).any()
    assert drawn.valid[0].all() and not drawn.valid.all()

    for each in range(B):
        kept = [t for t in range(max(0, newest + 1 - CAPACITY), newest) if not steps.last[t, each]]
        starts, counts = np.unique(start[env == each], return_counts=True)
        assert starts.tolist() == kept
        np.testing.assert_allclose(counts, COUNT / len(kept), rtol=0.5)


def test_half_of_the_skewed_windows_end_in_a_reward_and_none_crosses_an_episode_start():
    steps = history()
    drawn = jax.device_get(sample_skewed(filled(steps, 11)))
    time = drawn.steps.obs[..., 0]
    assert drawn.valid.all() and (np.diff(time, axis=0) == 1).all()
    assert not drawn.after.first.any()
    shares = (drawn.steps.reward[-1] != 0).reshape(B, COUNT).mean(1)
    mixed = []
    for env, starts in enumerate(time[0].reshape(B, COUNT)):
        kept = range(11 * T - CAPACITY, 11 * T - LENGTH)
        whole = np.array([t for t in kept if not steps.last[t : t + LENGTH, env].any()])
        np.testing.assert_array_equal(np.unique(starts), whole)
        rewarding = steps.reward[whole + LENGTH, env] != 0
        assert rewarding.mean() < 0.25
        mixed.append(rewarding.any())
    assert sum(mixed) == B - 1
    np.testing.assert_allclose(shares, np.where(mixed, 0.5, 0), atol=0.04)


@pytest.mark.parametrize("reward", [0.0, 1.0])
def test_with_one_kind_of_window_skewed_sampling_gives_that_kind(reward):
    steps = history()
    drawn = sample_skewed(filled(steps.replace(reward=np.full_like(steps.reward, reward)), 11))
    assert np.all(drawn.valid) and np.all(drawn.steps.reward[-1] == reward)


def test_without_a_window_nothing_is_valid():
    assert not np.any(sample(filled(history(), 0)).valid)
    steps = history()
    last = np.broadcast_to(np.arange(100)[:, None] % LENGTH == LENGTH - 1, steps.last.shape)
    brief = steps.replace(last=last, first=np.roll(last, 1, 0))
    assert not np.any(sample_skewed(filled(brief, 11)).valid)


def test_environments_draw_apart_and_devices_draw_as_one():
    replay = filled(jax.tree.map(lambda x: x[:, :1].repeat(B, 1), history()), 11)
    whole = np.asarray(sample_skewed(replay).steps.obs[0, :, 0]).reshape(B, COUNT)
    assert len(np.unique(whole, axis=0)) == B
    shards = jax.tree.map(lambda x: np.reshape(x, (2, B // 2, *x.shape[1:])), replay)
    split = jax.vmap(lambda r: r.sample_skewed(KEY, COUNT, LENGTH, "d"), axis_name="d")
    np.testing.assert_array_equal(jax.jit(split)(shards).steps.obs[:, 0, :, 0].ravel(), whole.flat)


def test_it_keeps_action_masks_and_drops_extras_that_were_not_asked_for():
    steps = history()
    steps = steps.replace(action_mask=steps.obs % 2 == 0, stats={"success": steps.last})

    @jax.jit
    def transitions(rows):
        replay = Replay.create(Spec(SPEC.obs, Discrete(2), action_mask=True), B, CAPACITY)
        return replay.add(rows).sample(KEY, 5, 1, None)

    drawn = transitions(window(steps, 0))
    assert drawn.extras is None
    assert jnp.array_equal(drawn.steps.action_mask, drawn.steps.obs % 2 == 0)


def test_a_window_longer_than_the_ring_is_refused():
    with pytest.raises(BadInput, match="6 rows cannot take 7"):
        jax.eval_shape(lambda: Replay.create(SPEC, B, T - 1).add(window(history(), 0)))


def test_no_window_crosses_a_start_that_no_last_row_precedes():
    steps = history()
    steps = steps.replace(first=steps.first | (steps.obs[..., 0] == 2 * T))
    windows = sample(filled(steps, 4))
    assert windows.valid.any()
    assert not (windows.valid & windows.after.first).any()
