import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import BadInput, make_env
from jaxrl.spaces import Box, MultiDiscrete
from tests.probes import Clock, Echo, Quiz

KEY = jax.random.key(0)


def play(env, actions):
    def step(state, row):
        return env.step(state, *row, 0.0)

    rows = jnp.asarray(actions), jax.random.split(KEY, len(actions))
    return jax.lax.scan(step, env.reset(KEY, 0.0)[0], rows)[1]


@pytest.mark.parametrize("terminal", [False, True])
def test_a_time_limit_truncates_unless_it_is_terminal(terminal):
    rows = play(make_env(Echo, time_limit=2, terminal_limit=terminal), [0, 0])
    assert (rows.last.tolist(), rows.terminated.tolist()) == ([False, True], [False, terminal])


def test_rewards_are_transformed_for_learning_and_raw_for_reports():
    env = make_env(Echo, reward_transform=lambda r: r - 1, reward_scale=2, reward_clip=3)
    rows = play(env, [0, 2, 4])
    assert (rows.reward.tolist(), rows.score.tolist()) == ([-2, 2, 3], [0, 2, 4])


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (np.sign, "cannot trace reward_transform .*Use jax.numpy"),
        (math.tanh, "cannot trace reward_transform"),
        (lambda r: max(r, 0), "cannot trace reward_transform .*jnp.where"),
        (lambda r: [0, 1][r.astype(int)], "cannot trace reward_transform"),
        (lambda r: None, "must keep the reward's shape"),
        (lambda r: jnp.stack([r, r]), "must keep the reward's shape"),
        ("sign", "must be a function"),
    ],
)
def test_a_transform_that_cannot_run_is_refused_when_it_is_given(transform, message):
    with pytest.raises(BadInput, match=message):
        make_env(Echo, reward_transform=transform)


def test_a_transform_sees_one_reward_of_a_host_batch():
    env = make_env("gymnasium:CartPole-v1", reward_transform=lambda r: 2 * r.sum())
    state, _ = env.reset(jax.random.split(KEY, 3), 0.0)
    assert env.step(state, np.zeros(3, np.int32), None, 0.0)[1].reward.tolist() == [2, 2, 2]


def test_a_repeated_action_stops_at_the_episodes_end():
    inner = make_env(Clock(limit=5), reward_scale=2)
    rows = play(make_env(inner, action_repeat=3), [0, 0])
    assert (rows.obs.ravel().tolist(), rows.last.tolist()) == ([3, 5], [False, True])
    assert (rows.reward.tolist(), rows.score.tolist()) == ([6, 4], [3, 2])


class Labelled(Clock):
    """Something happens on the second step, and on no other."""

    @staticmethod
    def label(time, row):
        time = jnp.asarray(time)
        labels = {"completed": time == 2, "events": time == 2, "follows": time != 2, "cells": time}
        return time, row.replace(labels=labels)

    def reset(self, key, progress):
        return self.label(*super().reset(key, progress))

    def step(self, time, action, key, progress):
        return self.label(*super().step(time, action, key, progress))


def test_a_repeated_action_keeps_what_happened_in_any_repeat():
    labels = play(make_env(Labelled(limit=9), action_repeat=3), [0, 0]).labels
    assert {name: x.tolist() for name, x in labels.items()} == {
        "completed": [True, False],
        "events": [True, False],
        "follows": [False, True],
        "cells": [3, 6],
    }


@pytest.mark.parametrize(("times", "horizon"), [(4, 5), (3, 7), (30, 1)])
def test_repeated_actions_shorten_the_padded_episode(times, horizon):
    assert make_env("PredatorPrey-easy", action_repeat=times).spec.horizon == horizon


def test_frames_are_stacked_oldest_first():
    assert play(make_env(Echo, frame_stack=3), [1, 2]).obs.tolist() == [[-1, -1, 1], [-1, 1, 2]]
    env = make_env(Quiz, frame_stack=3)
    expected = {
        "image": Box((12, 12, 3), "uint8"),
        "id": MultiDiscrete((2,) * 3),
        "scalar": Box((3,)),
    }
    assert env.spec.obs == expected
    shapes = jax.tree.map(lambda x: x.shape[1:], play(env, [0]).obs)
    assert shapes == {name: space.shape for name, space in expected.items()}


@pytest.mark.parametrize("first", [False, True])
def test_images_with_their_channels_first_are_stacked_on_those(first):
    env = make_env(Quiz, frame_stack=3, image_layout="channels-first")
    assert env.spec.obs["image"] == Box((36, 12, 1), "uint8", channels_first=True)
    assert play(env, [0]).obs["image"].shape == (1, 36, 12, 1)
    space, stack = Box((2, 1, 1), channels_first=True), jax.numpy.arange(6).reshape(6, 1, 1)
    pushed = env.push(space, stack, stack[:2] + 6, np.bool_(first))
    assert pushed[:, 0, 0].tolist() == ([6, 7] * 3 if first else [2, 3, 4, 5, 6, 7])


def test_actions_stick_with_their_probability_but_not_at_first():
    assert play(make_env(Echo, sticky_actions=1), [3, 1, 2]).reward.tolist() == [3, 3, 3]
    taken = play(make_env(Echo, sticky_actions=0.25), np.arange(4000)).reward
    assert np.mean(taken != np.arange(4000)) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(("limit", "times"), [(10, [0, 1, 2, 3, 4]), (3, [0, 1, 2])])
def test_random_starts_vary_and_never_end_the_episode(limit, times):
    env = make_env(Labelled(limit=limit), random_starts=4)
    _, rows = jax.vmap(env.reset, (0, None))(jax.random.split(KEY, 100), 0.0)
    assert np.unique(rows.obs).tolist() == times
    np.testing.assert_array_equal(rows.labels["cells"], rows.obs[:, 0])
    assert (rows.first.all(), rows.last.any(), rows.reward.any()) == (True, False, False)
