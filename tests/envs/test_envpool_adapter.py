"""Against the real envpool."""

import gc
import sys
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxrl
from jaxrl.envs.registry import aliases, names_code
from jaxrl.envs.suites import envpool as envpool_adapter
from jaxrl.envs.suites.minigrid import VOCABULARY
from jaxrl.errors import BadInput
from jaxrl.runs.config.layers import resolve
from jaxrl.runs.output.video import record
from jaxrl.spaces import Box, Discrete
from jaxrl.training.abstract import abstract_env
from jaxrl.training.checks import check
from jaxrl.training.rollout import tally

envpool = pytest.importorskip("envpool")

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 3)
SMALL = jaxrl.agents.PPO(num_envs=4, rollout_length=8, hidden_sizes=(8,), epochs=1, minibatches=1)


def play(env, actions, compiled=True):
    """The rows after [T, B] actions, and whether stepping called into Python."""
    state, _ = env.reset(KEYS[: actions.shape[1]], 0.0)

    def step(state, action):
        return env.step(state, action, None, 0.0)

    if compiled:
        program = jax.jit(lambda state: jax.lax.scan(step, state, actions)[1])
        return jax.device_get(program(state)), "callback" in program.lower(state).as_text()
    rows = []
    for action in actions:
        state, row = step(state, action)
        rows.append(row)
    return jax.tree.map(lambda *x: np.stack(x), *rows), True


@pytest.mark.parametrize(
    ("task", "by_callback"),
    [("CartPole-v1", False), ("LunarLanderContinuous-v3", False), ("Hopper-v4", True)],
)
def test_compiled_steps_equal_direct_ones(task, by_callback):
    env = jaxrl.make_env(f"envpool:{task}", max_episode_steps=5)
    draws = np.random.default_rng(0).uniform(0, 2, (12, 3, *env.spec.action.shape))
    actions = draws.astype(env.spec.action.dtype)
    rows, called = play(env, actions)
    jax.tree.map(np.testing.assert_array_equal, rows, play(env, actions, compiled=False)[0])
    assert called == (by_callback or sys.platform != "linux")
    assert rows.obs.dtype == np.float32
    assert np.flatnonzero(rows.last[:, 0]).tolist() == [4, 10]
    assert np.flatnonzero(rows.first[:, 0]).tolist() == [5, 11]
    assert not rows.terminated.any()


@pytest.mark.parametrize("task", ["CartPole-v1", "Pong-v5", "MiniGrid-Empty-5x5-v0", "FetchReach"])
@pytest.mark.parametrize("wrapping", [{}, {"reward_scale": 2.0, "frame_stack": 2}])
def test_the_likeness_has_the_rows_of_a_running_pool(task, wrapping):
    env = jaxrl.make_env(f"envpool:{task}", **wrapping)
    real = jax.tree.map(lambda x: np.asarray(x)[0], env.reset(KEYS[:2], 0.0)[1])
    like = jax.eval_shape(abstract_env(env).reset, KEY, 0.0)[1]
    chex.assert_trees_all_equal_shapes_and_dtypes(like, real)


def test_neighbouring_seeds_share_no_stream_and_one_seed_repeats():
    env = jaxrl.make_env("envpool:CartPole-v1")
    starts = [jaxrl.init(SMALL, env, jax.random.key(s)).actors.timestep.obs for s in (0, 1, 0)]
    assert len(np.unique(np.concatenate(starts[:2]), axis=0)) == 8
    np.testing.assert_array_equal(starts[0], starts[2])


def episode_figures(rows, name):
    """What the loop reports for the first environment's games."""
    figures, found, valid = {"return": 0.0, "length": 0.0}, [], True
    for index in range(len(rows.last)):
        row = jax.tree.map(lambda x: x[index, 0], rows)  # noqa: B023
        figures, ended = tally(figures, jnp.array(valid), row)
        valid = not row.last
        if ended:
            found.append(float(figures[name]))
            figures = {"return": 0.0, "length": 0.0}
    return found


def test_atari_learns_from_lives_and_clipped_rewards_but_reports_the_game():
    env = jaxrl.make_env("envpool:SpaceInvaders-v5")
    assert env.spec.obs == Box((84, 84, 4), np.uint8, 0, 255)
    rows, _ = play(env, np.ones((800, 1), np.int32))
    end = rows.game_over[:, 0].argmax() + 1
    assert rows.obs.dtype == np.uint8
    assert rows.terminated[:end].sum() == 3
    assert set(rows.reward.flat) == {0, 1}
    assert (
        episode_figures(rows, "return")[0] == rows.score[:end].sum() >= 5 * rows.reward[:end].sum()
    )


def test_an_atari_score_does_not_survive_a_timeout():
    env = jaxrl.make_env("envpool:Breakout-v5", max_episode_steps=10)
    rows, _ = play(env, np.zeros((22, 1), np.int32))
    assert episode_figures(rows, "length") == [10, 10]
    assert not rows.terminated.any()


def test_atari_frames_are_envpools_with_channels_last():
    state, row = jaxrl.make_env("envpool:Pong-v5", img_width=60).reset(KEYS[:1], 0.0)
    assert row.obs.shape == (1, 84, 60, 4)
    np.testing.assert_array_equal(row.obs[0, :, :, 3], state.pool.start.obs[0, 3])


@pytest.mark.parametrize("task", ["BabyAI-BossLevel-v0", "MiniGrid-LockedRoom-v0"])
def test_minigrid_gives_words_and_one_hot_cells(task):
    state, row = jaxrl.make_env(f"envpool:{task}").reset(jax.random.split(KEY, 16), 0.0)
    raw = state.pool.start.obs
    for ids, text in zip(np.asarray(row.obs["mission"]), raw["mission"], strict=True):
        words = bytes(text).rstrip(b"\0").decode().replace(",", "").split()
        assert [VOCABULARY[i] for i in ids] == words + [""] * (len(ids) - len(words))
    planes = np.split(np.asarray(row.obs["image"]), [11, 17], -1)
    np.testing.assert_array_equal(np.stack([x.argmax(-1) for x in planes], -1), raw["image"])


def test_minigrid_reports_success():
    forward, right = 2, 1
    actions = np.array([[forward], [forward], [right], [forward], [forward]], np.int32)
    rows, _ = play(jaxrl.make_env("envpool:MiniGrid-Empty-5x5-v0"), actions)
    assert rows.stats["success"][:, 0].tolist() == [0, 0, 0, 0, 1]


def test_evaluating_again_compiles_nothing_and_keeps_no_pool(monkeypatch, caplog):
    env = jaxrl.make_env("envpool:CartPole-v1")
    state = jaxrl.init(SMALL, env, KEY)
    first = jaxrl.evaluate(SMALL, state, env, KEY, 4)
    pools, original = [], envpool_adapter.EnvpoolEnv.open

    def watched(self, seeds):
        pools.append(weakref.ref(pool := original(self, seeds)))
        return pool

    monkeypatch.setattr(envpool_adapter.EnvpoolEnv, "open", watched)
    with jax.log_compiles():
        again = jaxrl.evaluate(SMALL, state, env, KEY, 4)
    gc.collect()
    assert "Compiling" not in caplog.text
    assert [pool() for pool in pools] == [None]
    np.testing.assert_array_equal(first["return"], again["return"])
    np.testing.assert_array_equal(first["return"], first["length"])


def test_pong_trains_resumes_and_records(tmp_path):
    settings = {"num_envs": 2, "rollout_length": 4, "hidden_sizes": (8,), "eval_episodes": 2}
    options = {"max_episode_steps": 6, "img_height": 36, "img_width": 36}
    jaxrl.runs.run(
        "a2c", "envpool:Pong-v5", tmp_path, steps=8, env_options=options, quiet=True, **settings
    )
    [run] = jaxrl.runs.resume(tmp_path, steps=16, quiet=True)["runs"]
    assert (run["status"], run["env_steps"], run["eval"]["length"]) == ("finished", 16, 6)
    agent, state = jaxrl.load(tmp_path)
    record(agent, state, jaxrl.make_env("envpool:Pong-v5", **options), KEY, tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as video:
        assert video.size == (160, 210)
        assert video.n_frames > 1


@pytest.mark.parametrize(
    ("agent", "task", "setting", "value"),
    [
        ("ppo", "Breakout-v5", "clip", 0.1),
        ("a2c", "Pong", "optimizer", "rmsprop"),
    ],
)
def test_presets_reach_their_family_and_suit_it(agent, task, setting, value):
    config = resolve(agent, f"envpool:{task}")
    assert config.values[setting] == value
    check(config.make_agent({}), config.make_env({}))


def test_an_id_without_a_version_is_the_latest():
    assert aliases("envpool:LunarLander")[1:] == ["envpool:LunarLander-v3", "envpool:Box2D"]
    assert jaxrl.make_env("envpool:LunarLander").spec.action == Discrete(4)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("Pnog-v5", {}, "Did you mean 'Pong-v5'"),
        ("Pong-v5", {"frameskip": 2}, "Did you mean 'frame_skip'"),
        ("Pong-v5", {"frame_skip": 0}, "at least 1"),
        ("Pong-v5", {"episodic_life": 3}, "true or false"),
        ("Pong-v5", {"seed": 3}, "Unknown environment option"),
        ("Pong-v5", {"base_path": "elsewhere"}, "Unknown environment option"),
        ("MyWayHome-v1", {"vzd_path": "program"}, "Unknown environment option"),
        ("Go9x9-v1", {}, "several players"),
    ],
)
def test_bad_input(task, options, message):
    with pytest.raises(BadInput, match=message):
        jaxrl.make_env(f"envpool:{task}", **options)


def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(BadInput, match=r"pip install '\.\[envpool\]'"):
        resolve("ppo", "envpool:Pong-v5")
    assert not names_code("envpool:Pong-v5")
