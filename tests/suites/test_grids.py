import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import spaces
from jaxrl.errors import BadInput
from tests.suites.rows import KEY, compare, whole_life


def test_craftax_rows_and_a_death_on_the_last_step():
    from craftax.craftax_env import make_craftax_env_from_name

    name = "Craftax-Classic-Symbolic-v1"
    plain = make_craftax_env_from_name(name, auto_reset=False)
    params = plain.default_params.replace(max_timesteps=6)

    def reset(key):
        obs, state = plain.reset(key, params)
        return state, {"obs": obs}

    def step(state, action, key):
        obs, state, reward, done, _ = plain.step(key, state, action, params)
        figures = {"achievements": state.achievements.sum(), "terminated": False}
        return state, {"obs": obs, "reward": reward, "last": done, **figures}

    env = jaxrl.make_env((make_craftax_env_from_name(name, auto_reset=True), params))
    compare(env, reset, step, length=10)
    dying = jax.jit(reset)(jax.random.key_data(KEY))[0].replace(timestep=5, player_health=0)
    assert jax.jit(env.step)(dying, 0, KEY, 0.0)[1].terminated


def test_craftax_lives_a_whole_life(tmp_path):
    scores = whole_life("craftax:Craftax-Classic-Symbolic-v1", tmp_path, {"max_timesteps": 3})
    assert scores["length"] == 3
    assert {"achievements", "achieved_collect_wood", "score"} <= scores.keys()
    with pytest.raises(BadInput, match="max_timesteps"):
        jaxrl.make_env("craftax:Craftax-Classic-Symbolic-v1", max_timesteps=0)


def test_navix_rows():
    import navix

    plain = navix.make("Navix-Empty-Random-5x5-v0", max_steps=12)

    def shown(now):
        flags = {
            "terminated": now.is_termination(),
            "last": now.is_done(),
            "success": now.reward > 0,
        }
        return now, {"obs": now.observation, "reward": now.reward, **flags}

    steps = lambda key: shown(plain.reset(key)), lambda now, a, _: shown(plain.step(now, a))
    rows = compare(jaxrl.make_env(plain), *steps, length=200)
    assert set(rows.terminated[rows.last]) == {False, True}


def test_navix_lives_a_whole_life(tmp_path):
    scores = whole_life("navix:Navix-DoorKey-5x5-v0", tmp_path, {"max_steps": 3}, devices=2)
    assert scores == {"return": 0, "length": 3, "success": 0}


@pytest.mark.parametrize(("name", "limit"), [("EmptyRandom-5x5", 12), ("MemoryS8", 60)])
def test_xminigrid_rows(name, limit):
    import xminigrid
    from xminigrid.wrappers import GymAutoResetWrapper

    plain, params = xminigrid.make(f"MiniGrid-{name}", max_steps=limit)

    def shown(now):
        flags = {"terminated": now.discount == 0, "last": now.last(), "success": now.reward > 0}
        return now, {"obs": now.observation, "reward": now.reward, **flags}

    env = jaxrl.make_env((GymAutoResetWrapper(plain), params))
    reset, step = (
        lambda k: shown(plain.reset(params, k)),
        lambda s, a, _: shown(plain.step(params, s, a)),
    )
    rows = compare(env, reset, step, length=20 * limit)
    assert set(rows.terminated[rows.last]) == {False, True}


def test_xminigrid_lives_a_whole_life(tmp_path):
    assert whole_life("xminigrid:MiniGrid-DoorKey-5x5", tmp_path, {"max_steps": 3})["length"] == 3


def test_xland_draws_rules_for_each_episode_and_needs_some(monkeypatch):
    import xminigrid
    from xminigrid.benchmarks import Benchmark

    name = "xminigrid:XLand-MiniGrid-R1-9x9"
    with pytest.raises(BadInput, match="option benchmark, one of trivial-21k"):
        jaxrl.make_env(name)
    empty = xminigrid.make(name.partition(":")[2])[1].ruleset
    goals = jnp.stack([empty.goal.at[:3].set(jnp.uint8([1, 3, colour])) for colour in (1, 2)])
    two = Benchmark(
        goals, jnp.stack([empty.rules] * 2), jnp.stack([empty.init_tiles] * 2), jnp.ones(2)
    )
    monkeypatch.setattr(xminigrid, "load_benchmark", {"trivial-21k": two}.get)
    env = jaxrl.make_env(name, benchmark="trivial-21k")
    states, _ = jax.jit(jax.vmap(env.reset, (0, None)))(jax.random.split(KEY, 8), 0.0)
    assert set(states.state.goal_encoding[:, 2].tolist()) == {1, 2}


@pytest.mark.parametrize("name", ["Snake-v1", "Tetris-v0", "Cleaner-v0", "LevelBasedForaging-v0"])
def test_jumanji_rows(name):
    import jumanji
    from jumanji.wrappers import AutoResetWrapper

    plain = jumanji.make(name, time_limit=3)
    env = jaxrl.make_env(AutoResetWrapper(plain))

    def shown(state, now):
        obs = now.observation._asdict()
        mask = obs.pop("action_mask").ravel()
        return state, {
            "obs": obs,
            "action_mask": mask,
            "reward": now.reward.sum(),
            "last": now.last(),
        }

    def step(state, action, _):
        action = jnp.stack(jnp.divmod(action, 10)) if name == "Tetris-v0" else action
        return shown(*plain.step(state, action))

    # In three allowed steps no game is over, so Jumanji's own endings are only its limit.
    assert not compare(env, lambda key: shown(*plain.reset(key)), step, length=9).terminated.any()


def test_a_jumanji_crash_on_the_last_step_is_terminal():
    env = jaxrl.make_env("jumanji:Snake-v1", time_limit=1, num_rows=2, num_cols=2)
    state, row = env.reset(KEY, 0.0)
    for action in range(4):
        after = env.step(state, jnp.int32(action), KEY, 0.0)[1]
        assert after.last and after.terminated == (not row.action_mask[action])


def test_a_jumanji_limit_can_be_raised():
    env = jaxrl.make_env("jumanji:RubiksCube-partly-scrambled-v0", max_steps=25)  # its own is 20
    step = lambda state, _: env.step(state, jnp.zeros(3, jnp.int32), KEY, 0.0)  # noqa: E731
    rows = jax.lax.scan(step, env.reset(KEY, 0.0)[0], length=25)[1]
    assert rows.last.tolist() == [False] * 24 + [True]


def test_every_jumanji_game_can_be_played():
    import jumanji

    for name in sorted(jumanji.registered_environments() - {"Sokoban-v0"}):  # it downloads levels
        env = jaxrl.make_env(f"jumanji:{name}")
        state, first = jax.eval_shape(env.reset, KEY, 0.0)
        row = jax.eval_shape(env.step, state, spaces.zeros(env.spec.action), KEY, 0.0)[1]
        assert jax.tree.structure(first) == jax.tree.structure(row), name
        if env.spec.action_mask:
            assert row.action_mask.shape == (env.spec.action.choices,), name


def test_jumanji_lives_a_whole_life(tmp_path):
    assert np.isclose(whole_life("jumanji:Snake-v1", tmp_path, {"time_limit": 3})["length"], 3)


def test_crafters_score_comes_from_the_rates_over_all_episodes():
    score = jaxrl.make_env("craftax:Craftax-Classic-Symbolic-v1").spec.constants["score"]
    figures = {"achieved_a": np.float32([1, 1, 0, 0]), "achieved_b": np.float32([0, 0, 0, 1])}
    each = score(figures | {"achievements": np.float32([1, 1, 0, 1])})
    assert each.mean() == pytest.approx((51 * 26) ** 0.5 - 1, rel=1e-5)
    assert each[2] < each[0] < each[3]  # the rarer achievement counts for more


def test_xminigrids_step_limit_follows_the_size_unless_it_is_set():
    def limit(**options):
        return jaxrl.make_env("xminigrid:MiniGrid-DoorKey-5x5", **options).game.params.max_steps

    assert (limit(height=8), limit(height=8, max_steps=9)) == (10 * 8 * 5, 9)
