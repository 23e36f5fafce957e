import dataclasses
import gc
import json

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import jaxrl
from jaxrl.envs.registry import names_code
from jaxrl.errors import BadInput
from jaxrl.runs.config.layers import resolve
from jaxrl.runs.output.video import record

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 2)
SMALL = jaxrl.agents.A2C(num_envs=2, rollout_length=4, hidden_sizes=(4,))


class Broken(Exception):
    pass


class Counting(gymnasium.Env):
    """Counts to 3, paying 1 a step. After `healthy` steps in all, it raises or observes NaN."""

    observation_space = spaces.Box(-9, 9, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))
    alive = 0

    def __init__(self, healthy=10**9, raises=False, render_mode=None):
        self.healthy, self.raises, self.render_mode = healthy, raises, render_mode
        Counting.alive += 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.array([0, self.np_random.random()]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time, self.healthy = self.time + 1, self.healthy - 1
        if self.healthy < 0 and self.raises:
            raise Broken("the simulator fell over")
        return (
            np.array([self.time, np.nan if self.healthy < 0 else 0]),
            1,
            False,
            self.time == 3,
            {},
        )

    def render(self):
        return np.full((6, 8, 3), 60 * self.time, np.uint8)

    def close(self):
        Counting.alive -= 1


class Echo(gymnasium.Env):
    """Observes its action, in nested spaces that do not count from 0."""

    action_space = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Discrete(2, start=5)])
    observation_space = spaces.Dict(
        seen=action_space, bits=spaces.MultiBinary(2), action_mask=spaces.MultiBinary(5)
    )

    def reset(self, *, seed=None, options=None):
        return self.step((0, 5))[0], {}

    def step(self, action):
        assert self.action_space.contains(action)
        obs = {"seen": action, "bits": np.int8([0, 1]), "action_mask": np.int8([1, 0, 1, 1, 1])}
        return obs, 0.0, False, False, {}


def test_the_final_observation_is_a_row_and_the_reset_is_not_counted():
    env = jaxrl.make_env(Counting)
    state, _ = env.reset(KEYS, 0.0)
    step = lambda state, action: env.step(state, action, KEYS, 0.0)  # noqa: E731
    _, rows = jax.lax.scan(step, state, np.zeros((8, 2, 1), np.float32))
    assert rows.obs[:, 0, 0].tolist() == [1, 2, 3, 0, 1, 2, 3, 0]
    assert rows.last[:, 0].tolist() == [0, 0, 1, 0] * 2
    assert rows.first[:, 0].tolist() == [0, 0, 0, 1] * 2
    assert not rows.terminated.any()
    assert len(np.unique(rows.obs[3::4, :, 1])) == 4


def test_stacked_frames_do_not_reach_into_the_previous_episode():
    env = jaxrl.make_env(Counting, frame_stack=2)
    state, times = env.reset(KEYS, 0.0)[0], []
    for _ in range(5):
        state, row = env.step(state, np.zeros((2, 1), np.float32), KEYS, 0.0)
        times.append(row.obs[1, ::2].tolist())
    assert times == [[0, 1], [1, 2], [2, 3], [0, 0], [0, 1]]


@pytest.mark.parametrize("compiled", [False, True])
def test_nested_spaces_count_from_zero_both_ways(compiled):
    env = jaxrl.make_env(Echo)
    state, _ = env.reset(KEYS, 0.0)
    actions = np.array([[0, 1], [2, 0]], np.int32)
    _, row = (jax.jit(env.step) if compiled else env.step)(state, actions, KEYS, 0.0)
    np.testing.assert_array_equal(np.stack(row.obs["seen"], 1), actions)
    assert row.obs["bits"].tolist() == [[False, True]] * 2
    assert row.action_mask.tolist() == [[True, False, True, True, True]] * 2


@pytest.mark.parametrize("frames", [1, 2])
def test_an_export_speaks_in_the_environments_own_values(tmp_path, frames):
    env = jaxrl.make_env(Echo, frame_stack=frames)
    state = jaxrl.init(SMALL, env, KEY)
    bare = {"greedy": True, "apply_wrappers": False}
    policy = jaxrl.runs.export(SMALL, state, tmp_path / "policy", **bare)
    state = state.replace(actors=None)
    plain = state.agent.replace(spec=dataclasses.replace(env.spec, constants={}))
    unshifted = jaxrl.runs.export(SMALL, state.replace(agent=plain), tmp_path / "p", **bare)

    def act(exported, seen):
        obs = {"bits": np.ones((6, 2 * frames), bool), "seen": tuple(seen)}
        if frames > 1:
            obs["seen"] = tuple(np.stack([x] * frames, 1) for x in seen)
        others = np.zeros((6, 0), np.float32), np.ones(6, bool), np.uint32(0)
        return exported.call(obs, *others, action_mask=np.ones((6, 5), bool))[0]

    seen, starts = np.int32([[0, 0, 1, 1, 2, 2], [0, 1] * 3]), np.int32([-1, 5])
    wanted = act(unshifted, seen)
    assert len(np.unique(wanted, axis=0)) > 1
    np.testing.assert_array_equal(act(policy, seen + starts[:, None]), wanted + starts)


def test_check_env_accepts_bits_and_shifted_spaces():
    assert jaxrl.check_env(Echo, steps=3, random_start=False) is None


def test_a_tuple_of_discrete_observations_trains():
    env = jaxrl.make_env("gymnasium:Blackjack-v1", max_episode_steps=3)
    state, metrics = jaxrl.train(SMALL, env, KEY, 16)
    assert np.isfinite(metrics["loss"]).all()
    assert 1 <= jaxrl.evaluate(SMALL, state, env, KEY, 2)["length"].max() <= 3


def test_an_exception_surfaces_as_itself(caplog, tmp_path):
    env = jaxrl.make_env(Counting, healthy=2, raises=True)
    with pytest.raises(Broken, match="fell over") as caught:
        jaxrl.train(SMALL, env, KEY, 16)
    assert caught.traceback[-1].name == "step"
    state = jaxrl.init(SMALL, env, KEY)
    with pytest.raises(Broken):
        jaxrl.evaluate(SMALL, state, env, KEY, 2)
    with pytest.raises(Broken):
        jaxrl.iterate(SMALL, env, state, 0.0)
    with pytest.raises(Broken):
        jaxrl.runs.run(SMALL, env, tmp_path, steps=16, quiet=True)
    assert not caplog.records


def test_a_nan_ends_the_run_as_diverged_with_its_batch(tmp_path):
    jaxrl.runs.run(SMALL, jaxrl.make_env(Counting, healthy=4), tmp_path, steps=80, quiet=True)
    [run] = json.loads((tmp_path / "summary.json").read_text())["runs"]
    assert (run["status"], run["fault"]) == ("diverged", {"quantity": "observation", "update": 2})
    with np.load(tmp_path / "diverged" / "run-0.npz") as batch:
        assert any(np.isnan(batch[name]).any() for name in batch if "obs" in name)
    with pytest.warns(UserWarning, match="diverged at update 2"):
        _, state = jaxrl.load(tmp_path, env=Counting, agent=SMALL)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state.agent))


def test_runs_take_turns_and_close_their_environments(tmp_path):
    gc.collect()
    before = Counting.alive
    summary = jaxrl.runs.run(
        SMALL, Counting, tmp_path, steps=16, seeds=2, eval_every=8, eval_episodes=2, quiet=True
    )
    assert [run["eval"] for run in summary["runs"]] == [{"return": 3, "length": 3}] * 2
    assert [run["env_steps"] for run in summary["runs"]] == [18, 18]
    gc.collect()
    assert Counting.alive <= before


def test_a_video_shows_every_row(tmp_path):
    env = jaxrl.make_env(Counting, render_mode="rgb_array")
    state = jaxrl.init(SMALL, env, KEY)
    record(SMALL, state, env, KEY, tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as video:
        assert (video.size, video.n_frames) == ((8, 6), 4)
    with pytest.raises(BadInput, match="rgb_array"):
        record(SMALL, state, jaxrl.make_env(Counting), KEY, tmp_path / "b.gif")


def test_options_reach_the_constructor():
    env = jaxrl.make_env("gymnasium:FrozenLake-v1", map_name="8x8")
    assert env.spec.obs.n == 64


def test_a_whole_default_takes_a_fraction():
    env = jaxrl.make_env("gymnasium:MountainCar-v0", goal_velocity="0.05")
    assert env.factory().unwrapped.goal_velocity == 0.05


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("gymnasium:CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("gymnasium:no_such_module:A-v0", {}, "No module named 'no_such_module'"),
        ("gymnasium:Pendulum-v1", {"gg": 1}, "Did you mean 'g'"),
        ("gymnasium:Pendulum-v1", {"g": "high"}, "must be a number"),
        ("gymnasium:Pendulum-v1", {"action_repeat": 2}, "only on JAX environments"),
        ("gymnasium:FrozenLake-v1", {"map_name": "9x9"}, "does not work with.*9x9"),
        ("LunarLander-v3", {}, "gymnasium:LunarLander-v3"),
        (Counting, {"speed": 2}, "Unknown environment option"),
        (Echo(), {}, "Pass a function"),
        (lambda: gymnasium.vector.SyncVectorEnv([Echo]), {}, "a single one"),
    ],
)
def test_bad_input(source, options, message):
    with pytest.raises(BadInput, match=message):
        jaxrl.make_env(source, **options)


def test_one_shared_instance_and_tracing_are_refused():
    shared = Echo()
    with pytest.raises(BadInput, match="again and again"):
        jaxrl.make_env(lambda: shared).reset(KEYS, 0.0)
    with pytest.raises(BadInput, match="under jit or vmap"):
        jax.vmap(lambda key: jaxrl.init(SMALL, jaxrl.make_env(Echo), key))(KEYS)


def test_a_file_may_name_a_registered_id_but_no_module():
    assert resolve("ppo", None, file={"env": "gymnasium:Taxi"}).env == "gymnasium:Taxi"
    with pytest.raises(BadInput, match="is code"):
        resolve("ppo", None, file={"env": "gymnasium:my_module:Task-v0"})
    assert [names_code(name) for name in ("a:b", "envpool.x:b", "CartPole-v1")] == [1, 1, 0]
