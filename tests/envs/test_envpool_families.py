"""One task of each of envpool's families, whose rows must equal envpool's own."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import spaces
from jaxrl.envs import host
from jaxrl.envs.foreign import split_mask
from jaxrl.errors import BadInput

envpool = pytest.importorskip("envpool")

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 2)
SMALL = jaxrl.agents.PPO(num_envs=2, rollout_length=4, hidden_sizes=(4,), epochs=1, minibatches=1)
_FIRST = {
    module: task for task, (module, *_) in reversed(envpool.registration.registry.specs.items())
}
TASKS = _FIRST | {"envpool.pgx": "Play2048-v1", "envpool.jumanji": "Snake-v1"}
DOOM = TASKS.pop("envpool.vizdoom")


def made(task, **options):
    try:
        return jaxrl.make_env(f"envpool:{task}", **options)
    except BadInput as error:
        if task not in envpool.list_all_envs() or "cannot make" in str(error):
            pytest.skip(str(error))  # a later version's task, or a system library is missing
        raise


def play(env, steps, choose):
    state, row = env.reset(KEYS, 0.0)
    rows, actions = [row], []
    for time in range(steps):
        actions.append(np.asarray(choose(time, row), env.spec.action.dtype))
        state, row = env.step(state, actions[-1], None, 0.0)
        rows.append(row)
    return jax.tree.map(lambda *x: np.stack(x), *rows), actions


def first_allowed(env):
    if env.spec.action_mask:
        return lambda _, row: np.argmax(row.action_mask, -1)
    return lambda *_: spaces.zeros(env.spec.action, 2)


def test_vizdoom_in_a_process_of_its_own(tmp_path):
    """It writes a folder, and it forks, which can hang among the threads of earlier tests."""
    call = f"runpy.run_path({__file__!r})['test_rows_equal_envpools_own']({DOOM!r})"
    subprocess.run(
        [sys.executable, "-c", f"import runpy; {call}"], cwd=tmp_path, check=True, timeout=120
    )


def test_vizdooms_games_need_not_race_to_make_their_folder(tmp_path, monkeypatch):
    def first_game(*_, **__):
        raise LookupError([path.name for path in tmp_path.iterdir()])

    env = made(DOOM)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(envpool, "make_gymnasium", first_game)
    with pytest.raises(LookupError, match="_vizdoom"):
        env.open([1, 2])


@pytest.mark.parametrize("task", TASKS.values())
def test_rows_equal_envpools_own(task):
    env = made(task, max_episode_steps=3)
    rows, actions = play(env, 5, first_allowed(env))
    seeds = host._seeds(KEYS).tolist()
    pool = envpool.make_gymnasium(task, num_envs=2, seed=seeds, **dict(env.config))
    (obs, info), reward, ended, length = pool.reset(), np.zeros(2), np.zeros(2, bool), np.zeros(2)
    for time, action in enumerate(actions):
        row, (obs, mask) = jax.tree.map(lambda x, t=time: x[t], rows), split_mask(obs)
        if env.family.name == "MiniGrid":
            np.testing.assert_array_equal(
                row.obs["image"][..., :11].argmax(-1), obs["image"][..., 0]
            )
        else:
            obs = np.moveaxis(obs, 1, -1) if env.family.channels_first else obs
            cast = jax.tree.map(lambda ours, x: x.astype(ours.dtype), row.obs, obs)
            jax.tree.map(np.testing.assert_array_equal, row.obs, cast)
        np.testing.assert_array_equal(row.action_mask, info.get("legal_action_mask", mask))
        np.testing.assert_array_equal(row.reward, np.float32(reward))
        np.testing.assert_array_equal(row.last, ended | (length == 3))
        np.testing.assert_array_equal(row.first, length == 0)
        if (length == 3).any() and not ended.all():  # we made the cut, so envpool would play on
            assert rows.first[time + 1][length == 3].all()
            break
        length = np.where(ended, 0, length + 1)
        obs, reward, terminated, truncated, info = pool.step(action)
        ended = terminated | truncated
    assert rows.last[:4].any(0).all()


@pytest.mark.parametrize("task", ["CliffWalking-v1", "Snake-v1", "Maze-v0"])
def test_a_limit_that_envpool_ignores_is_kept(task):
    env = made(task, max_episode_steps=7)

    # Taking the first and the last allowed action in turn goes nowhere.
    def to_and_fro(time, row):
        allowed = np.ones((2, 4)) if row.action_mask is None else row.action_mask
        return np.argmax(allowed * (np.arange(1, 5) ** (-1.0) ** time), -1)

    rows, _ = play(env, 16, to_and_fro)
    assert [np.flatnonzero(x).tolist() for x in (rows.last[:, 0], rows.first[:, 0])] == [
        [7, 15],
        [0, 8, 16],
    ]
    assert not rows.terminated[:, 0].any() and not rows.reward[8].any()


def test_a_limit_that_envpool_cannot_reach_is_refused():
    with pytest.raises(BadInput, match="ends after 100 steps"):
        jaxrl.make_env("envpool:Maze-v0", max_episode_steps=101)


def test_a_goal_on_the_last_step_is_a_success_and_terminal():
    env = made("MiniGrid-Empty-5x5-v0", max_episode_steps=5)
    rows, _ = play(env, 5, lambda time, _: [[2, 2, 1, 2, 2][time], 0])
    np.testing.assert_allclose(rows.reward[5], [0.1, 0], atol=1e-6)
    assert rows.last[5].all()
    assert rows.terminated[5].tolist() == rows.stats["success"][5].tolist() == [True, False]


def test_an_id_that_resets_at_once_has_the_episodes_of_the_plain_one():
    ids = "Craftax-Classic-Symbolic-AutoReset-v1", "Craftax-Classic-Symbolic-v1"
    both = [play(made(task, max_episode_steps=3), 9, lambda *_: [1, 5])[0] for task in ids]
    jax.tree.map(np.testing.assert_array_equal, *both)


@pytest.mark.parametrize("task", ["Play2048-v1", "Tetris-v0", "Cleaner-v0"])
def test_masks_are_obeyed(task):
    env = made(task)
    window = jax.jit(jaxrl.training.loop.collect)(SMALL, env, jaxrl.init(SMALL, env, KEY), 0.0)[1]
    sizes, masks = spaces.sizes_of(env.spec.action), np.asarray(window.before.action_mask)
    places = np.reshape(window.action, (4, 2, -1)) + np.cumsum((0, *sizes[:-1]))
    assert np.take_along_axis(masks, places, -1)[window.valid].all()
    assert not masks.all()


def test_an_entry_of_size_zero_trains():
    _, metrics = jaxrl.train(SMALL, made("DmcCmuHumanoidRunWalls-v1"), KEY, 8)
    assert np.isfinite(metrics["loss"]).all()


@pytest.mark.parametrize(("shown", "inputs"), [(False, 48), (True, 171)])
def test_a_playground_actor_reads_no_privileged_state_unless_asked(shown, inputs):
    env = made("Go1JoystickFlatTerrain-v1", actor_sees_privileged=shown)
    shapes = {x.shape for x in jax.tree.leaves(jax.eval_shape(lambda: SMALL.init(env.spec, KEY)))}
    assert shapes & {(48, 4), (171, 4)} == {(inputs, 4), (171, 4)}


def test_meta_world_counts_a_success_that_is_lost_again():
    env = made("MetaWorld/Reach-v3", max_episode_steps=70, partially_observable=False)

    def there_and_away(time, row):
        towards = np.pad(20 * (row.obs[:, -3:] - row.obs[:, :3]), ((0, 0), (0, 1)))
        return np.stack([towards[0] if time < 50 else [0, -1, 1, 0], np.zeros(4)])

    rows, _ = play(env, 72, there_and_away)
    assert rows.last[70].all() and rows.reward[70, 0] < rows.reward[50, 0]
    assert rows.stats["success"][70:].tolist() == [[1, 0], [0, 0], [0, 0]]


@pytest.mark.skipif(sys.platform != "linux", reason="only there has envpool any handler")
@pytest.mark.parametrize(
    ("platform", "by_callback"), [("cpu", False), ("cuda", True), ("tpu", True)]
)
def test_a_platform_with_no_handler_steps_by_callback(platform, by_callback, monkeypatch):
    kind = type(envpool.make_gymnasium("CartPole-v1"))
    handlers = kind._xla

    def for_the_cpu_alone(pool):
        return [(name, (*x[:2], (x[2][0], None))) for name, x in handlers(pool)]

    monkeypatch.setattr(kind, "_xla", for_the_cpu_alone)
    # JAX cannot lower a real callback for a platform that this machine lacks.
    monkeypatch.setattr(host, "call_python", lambda _, shapes, *arguments: spaces.zeros(shapes))
    env = made("CartPole-v1")
    traced = jax.jit(env.step).trace(env.reset(KEYS, 0.0)[0], np.zeros(2, np.int32), KEYS, 0.0)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert (kind.__name__ not in text) == by_callback


def test_craftax_classic_has_crafters_score():
    env = made("Craftax-Classic-Symbolic-v1", max_episode_steps=60)
    found = jaxrl.evaluate(SMALL, jaxrl.train(SMALL, env, KEY, 8)[0], env, KEY, 8)
    rates = np.array([100 * x.mean() for name, x in found.items() if name.startswith("achieved_")])
    assert len(rates) == 22 and rates.any()
    assert found["score"].mean() == pytest.approx(np.expm1(np.log1p(rates).mean()), rel=1e-4)
