import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import spaces
from jaxrl.envs import host
from jaxrl.errors import BadInput
from tests.suites.rows import KEY, SMALL, compare, whole_life

KEYS = jax.random.split(KEY, 2)


def own(env, more):
    def each(values, width=None):
        arrays = [values[name] for name in env.agents]
        return jnp.stack([jnp.pad(x, (0, width - len(x))) for x in arrays] if width else arrays)

    width = max(env.observation_space(name).shape[0] for name in env.agents)

    def reset(key):
        obs, state = env.reset(key)
        return state, {"obs": each(obs, width)}

    def step(state, action, key):
        obs, state, rewards, dones, _ = env.step_env(
            key, state, dict(zip(env.agents, action, strict=True))
        )
        row = {"obs": each(obs, width), "reward": each(rewards), "last": dones["__all__"]}
        return state, row | more(each, obs, state, dones)

    return reset, step


def test_smax_rows_with_units_that_fall_before_the_end():
    import jaxmarl
    from jaxmarl.environments.smax import map_name_to_scenario
    from jaxmarl.wrappers.baselines import SMAXLogWrapper

    plain = jaxmarl.make("HeuristicEnemySMAX", scenario=map_name_to_scenario("3m"))

    def more(each, obs, state, dones):
        masks = each(plain.get_avail_actions(state))
        return {"state": obs["world_state"], "alive": ~each(dones), "action_mask": masks}

    rows = compare(jaxrl.make_env(SMAXLogWrapper(plain)), *own(plain, more), length=40)
    assert (~rows.alive.all(-1) & ~rows.last).any()
    assert rows.terminated[rows.last].all() and not rows.stats["success"].any()


def test_mpe_rows_with_unequal_agents_end_in_a_truncation():
    import jaxmarl

    name = "MPE_simple_speaker_listener_v4"
    plain, env = jaxmarl.make(name, max_steps=3), jaxrl.make_env(f"jaxmarl:{name}", max_steps=3)
    rows = compare(env, *own(plain, lambda *_: {"terminated": jnp.zeros(2)}), length=8)
    assert rows.action_mask[0].sum(-1).tolist() == [3, 5]


@pytest.mark.parametrize(
    "name",
    ["MPE_simple_world_comm_v3", "MPE_simple_facmac_v1", "hanabi", "overcooked", "overcooked_v2",
     "coin_game", "switch_riddle", "jaxnav", "hopper_3x1", "SMAX", "2s3z"],
)  # fmt: skip
def test_other_games_fit_the_loop(name):
    env = jaxrl.make_env(f"jaxmarl:{name}")
    agent = jaxrl.agents.PPO(**SMALL, critic="central")
    assert jax.eval_shape(lambda: jaxrl.train(agent, env, KEY, 8)[1])["loss"].shape == (1,)


def stepped(env, *actions, change=lambda state: state, progress=0.0):
    """The rows after these actions of the whole team, from a start that `change` has edited."""
    (own, alive), _ = jax.jit(env.reset)(KEY, 0.0)
    state, rows, step = (change(own), alive), [], jax.jit(env.step)
    for action in actions:
        state, row = step(state, jnp.asarray(action, env.spec.action.dtype), KEY, progress)
        rows.append(row)
    return jax.tree.map(lambda *x: np.stack(x), *rows)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("coin_game", {"num_inner_steps": 1, "num_outer_steps": 2}),
        ("overcooked", {"max_steps": 2}),
        ("jaxnav", {"max_steps": 2, "num_agents": 1, "act_type": "Discrete"}),
    ],
)
def test_a_time_limit_is_no_true_ending(name, options, capsys):
    env = jaxrl.make_env(f"jaxmarl:{name}", **options)
    wait = np.full(env.spec.agents, 2 if name == "jaxnav" else 0)
    rows = stepped(env, wait, wait)
    assert rows.last.tolist() == [False, True] and not rows.terminated.any()
    assert "action" not in capsys.readouterr().out


@pytest.mark.parametrize("answers", [False, True])
def test_the_riddles_last_day_is_a_true_ending_only_with_an_answer(answers):
    rows = stepped(jaxrl.make_env("jaxmarl:switch_riddle"), *[[0] * 3] * 5, [2 * answers] * 3)
    assert rows.last[-1] and rows.terminated[:, 0].tolist() == [False] * 5 + [answers]


def test_a_robot_that_arrives_on_the_last_step_has_truly_ended():
    def arrive(state):
        return state.replace(goal=state.goal.at[0].set(state.pos[0]))

    env = jaxrl.make_env("jaxmarl:jaxnav", max_steps=1, num_agents=2)
    rows = stepped(env, np.zeros((2, 2)), change=arrive)
    assert rows.last.all() and rows.terminated.tolist() == [[True, False]]


@pytest.mark.parametrize("falls", [False, True])
def test_mabrax_shows_its_final_observation_and_tells_a_fall_from_the_limit(falls, monkeypatch):
    from brax import envs
    from brax.envs.fast import Fast

    class Falling(Fast):
        def step(self, state, action):
            return state.replace(obs=state.obs + 1, done=jnp.float32(falls & (state.obs[0] == 1)))

    monkeypatch.setitem(envs._envs, "hopper", lambda backend: Falling())
    one = {"agent_0": jnp.array([0])}
    options = {"agent_obs_mapping": one, "agent_action_mapping": one, "episode_length": 2}
    rows = stepped(jaxrl.make_env("jaxmarl:hopper_3x1", **options), [[0]], [[0]])
    assert (rows.obs.ravel().tolist(), rows.last.tolist()) == ([1, 2], [False, True])
    assert rows.terminated.ravel().tolist() == [False, falls]


def test_overcookeds_shaped_reward_fades_and_is_not_reported():
    def at_the_pot(state):
        from jaxmarl.environments.overcooked.common import OBJECT_TO_INDEX

        return state.replace(
            agent_pos=jnp.asarray([[2, 1], [3, 2]], state.agent_pos.dtype),
            agent_dir_idx=jnp.zeros_like(state.agent_dir_idx),
            agent_dir=jnp.asarray([[0, -1]] * 2, state.agent_dir.dtype),
            agent_inv=state.agent_inv.at[0].set(OBJECT_TO_INDEX["onion"]),
        )

    env = jaxrl.make_env("jaxmarl:overcooked", shaped_reward=True, shaping_horizon=0.5)
    for progress, paid in [(0.0, 3), (0.25, 1.5), (0.75, 0)]:
        rows = stepped(env, [5, 4], change=at_the_pot, progress=progress)
        assert (rows.reward.tolist(), rows.score.tolist()) == ([[paid, 0]], [0])
    with pytest.raises(BadInput, match="no effect without shaped_reward"):
        jaxrl.make_env("jaxmarl:overcooked", shaping_horizon=0.5)


def test_a_game_that_a_name_cannot_make_is_refused():
    with pytest.raises(BadInput, match="'policy' and 'params'"):
        jaxrl.make_env("jaxmarl:LearnedPolicyEnemySMAX")


def test_rock_paper_scissors_plays():
    env = jaxrl.make_env("pettingzoo:rps")
    row = env.step(env.reset(KEYS, 0.0)[0], np.int32([[0, 1], [0, 2]]), KEYS, 0.0)[1]
    assert row.reward.tolist() == [[-1, 1], [1, -1]]


@pytest.mark.parametrize("name", ["storm", "storm_2p", "storm_np"])
def test_games_with_an_interface_of_their_own_are_refused(name):
    with pytest.raises(BadInput, match="by name"):
        jaxrl.make_env(f"jaxmarl:{name}")


def test_smax_lives_a_whole_life(tmp_path):
    scores = whole_life("jaxmarl:SMAX_3m", tmp_path, {"max_steps": 2}, critic="central", devices=2)
    assert (scores["length"], scores["success"]) == (3, 0)


def test_pettingzoo_rows_with_unequal_agents():
    from mpe2 import simple_speaker_listener_v4 as game

    env = jaxrl.make_env(game.parallel_env(max_cycles=3))
    plain, (state, row) = game.parallel_env(max_cycles=3), env.reset(KEYS, 0.0)
    (obs, _), rewards, cut = plain.reset(seed=int(host._seeds(KEYS)[1])), {}, {}
    for time in range(7):
        for index, name in enumerate(plain.possible_agents):
            np.testing.assert_array_equal(
                row.obs[1, index], np.pad(obs[name], (0, 11 - len(obs[name])))
            )
            assert row.reward[1, index] == np.float32(rewards.get(name, 0))
        np.testing.assert_array_equal(row.labels["state"][1], plain.state())
        assert (row.first[1], row.last[1]) == (time % 4 == 0, any(cut.values()))
        assert row.action_mask[1].sum(-1).tolist() == [3, 5] and not row.terminated.any()
        actions = np.int32([[0, 0], [time % 3, time % 5]])
        state, row = env.step(state, actions, KEYS, 0.0)
        if plain.agents:
            obs, rewards, _, cut, _ = plain.step(dict(zip(plain.agents, actions[1], strict=True)))
        else:
            (obs, _), rewards, cut = plain.reset(), {}, {}


def test_pettingzoo_agents_come_and_go():
    import gymnasium
    import pettingzoo

    class Shifts(pettingzoo.ParallelEnv):
        """The first agent ends after one step, and the second joins then. Each has one action."""

        possible_agents = ("early", "late", "always")

        def observation_space(self, agent):
            return gymnasium.spaces.Box(0, 9, (1,))

        def action_space(self, agent):
            return gymnasium.spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            self.time, self.agents = 1, ["early", "always"]
            return self.shown(self.agents)

        def step(self, actions):
            assert actions == dict.fromkeys(self.agents, 1)
            self.time += 1
            obs, infos = self.shown({*self.agents, "late"})
            self.agents = ["late", "always"] if self.time < 4 else []
            cut = dict.fromkeys(obs, self.time == 4)
            return obs, dict.fromkeys(actions, 1), {"early": self.time == 2}, cut, infos

        def shown(self, names):
            info = {"action_mask": np.int8([0, 1]), "is_success": self.time == 4}
            return {x: np.float32([self.time]) for x in names}, dict.fromkeys(names, info)

    env = jaxrl.make_env(Shifts)
    for agent in (
        jaxrl.agents.IC3Net(num_envs=2, rollout_length=4, hidden_size=4),
        jaxrl.agents.PPO(**SMALL),
    ):
        state = jaxrl.init(agent, env, KEY)
        rows = jax.jit(jaxrl.training.loop.collect)(agent, env, state, 0.0)[1].steps
        assert rows.alive[:, 0].T.tolist() == [[1, 0, 0, 0, 1], [0, 1, 1, 1, 0], [1] * 5]
        assert rows.terminated[:, 0].T.tolist() == [[0, 1, 0, 0, 0], [0] * 5, [0] * 5]
        assert rows.last[:, 0].tolist() == [0, 0, 0, 1, 0]
        state, metrics = jaxrl.train(agent, env, KEY, 8)
        assert (metrics["episode_return"], metrics["episode_success"]) == (pytest.approx(2), 1)


def test_pettingzoo_lives_a_whole_life_in_workers(tmp_path):
    name, options = "pettingzoo:simple_spread", {"max_cycles": 3, "N": 2}
    assert whole_life(name, tmp_path, options, critic="central", worker_processes=1)["length"] == 3


def test_pettingzoo_ids_and_turns():
    from mpe2 import simple_v3

    for name in ("mpe2.simple_v3", "mpe/simple-v3", "simple"):
        assert jaxrl.make_env(f"pettingzoo:{name}").spec.action == spaces.Discrete(5)
    with pytest.raises(BadInput, match="Did you mean 'mpe/simple_spread-v"):
        jaxrl.make_env("pettingzoo:simple_spread_v1")
    with pytest.raises(BadInput, match="take turns"):
        jaxrl.make_env(simple_v3.env())
