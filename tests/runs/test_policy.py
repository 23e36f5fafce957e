"""`jaxrl.Policy`, and a state from `jaxrl.train` as a run folder."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import BadInput, Policy, runs
from jaxrl.agents import PPO, PQN, SAC, Feudal, NormalizeObservations, NormalizeRewards
from jaxrl.cli import main
from jaxrl.envs.registry import recipe_of
from jaxrl.spaces import MultiDiscrete
from jaxrl.training.stacking import select
from tests import tiny
from tests.probes import Clock, Lottery, Quiz

KEY = jax.random.key(0)
SMALL = {"num_envs": 4, "rollout_length": 6, "hidden_sizes": (4,), "epochs": 1, "minibatches": 1}
RECURRENT = PPO(**SMALL, memory="gru", memory_size=3)


def trained(agent, env, steps=48):
    return Policy(agent, jaxrl.train(agent, env, KEY, steps)[0], env)


def untrained(agent, env):
    return Policy(agent, jaxrl.init(agent, env, KEY), env)


@pytest.fixture(scope="module")
def pendulum():
    return trained(RECURRENT, jaxrl.make_env("Pendulum-v1", max_steps_in_episode=5, frame_stack=2))


class Shop(gymnasium.Env):
    """Neither its observations nor its choices count from 0."""

    spaces = gymnasium.spaces
    observation_space = spaces.Dict(
        day=spaces.Discrete(3, start=1), stock=spaces.Box(0, 9, (2,), np.float64)
    )
    action_space = spaces.Dict(price=spaces.Discrete(3, start=5), order=spaces.Box(2, 4, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 1
        return {"day": 1, "stock": self.np_random.uniform(0, 9, 2)}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.day += 1
        obs = {"day": self.day, "stock": self.np_random.uniform(0, 9, 2)}
        return obs, float(action["price"]), self.day == 3, False, {}


def test_predicting_step_by_step_repeats_the_rollout(pendulum):
    rows = pendulum.rollout(3)
    frames, actions = rows["obs"][:, -3:], rows["action"]
    alone = [pendulum.predict(*row) for row in zip(frames, rows["first"], strict=True)]
    np.testing.assert_allclose(alone, actions, atol=1e-6)
    pendulum.reset()
    together = [pendulum.predict(batch) for batch in frames.reshape(3, 5, 3).swapaxes(0, 1)]
    np.testing.assert_allclose(np.swapaxes(together, 0, 1).reshape(15, 1), alone, atol=1e-6)
    assert not np.allclose(pendulum.predict(frames[::5]), together[0], atol=1e-6)


def test_each_rollout_has_new_episodes_that_follow_the_policys_seed(pendulum):
    one, same, other = (Policy(RECURRENT, pendulum.state, pendulum.env, seed=n) for n in (1, 1, 2))
    starts = [policy.rollout()["obs"][0, 0] for policy in (one, same, other, one)]
    assert starts[0] == starts[1] and len(set(starts)) == 3


def test_a_rollout_holds_the_episodes_of_evaluate(tmp_path):
    policy = untrained(PPO(**SMALL), jaxrl.make_env(Lottery(), reward_scale=0.5))
    rows = policy.rollout(8, tmp_path / "rows.npz", seed=3, max_length=4)
    scores = jaxrl.evaluate(
        policy.agent, policy.state, policy.env, jax.random.key(3), 8, greedy=True, max_length=4
    )
    assert set(scores["return"].tolist()) == {1, 4}
    np.testing.assert_array_equal(np.bincount(rows["episode"], rows["reward"]), scores["return"])
    np.testing.assert_array_equal(rows["terminated"], rows["obs"][:, 0] < 0.5)
    np.testing.assert_array_equal(np.roll(rows["terminated"] | rows["truncated"], 1), rows["first"])
    jax.tree.map(np.testing.assert_array_equal, dict(np.load(tmp_path / "rows.npz")), rows)


def test_looking_leaves_the_memory_alone_and_matches_the_network(pendulum):
    frames = np.float32([[1, 0, 2], [0, 1, -3]])
    pendulum.reset()
    pendulum.predict(frames[0])
    value, policy = pendulum.value(frames[1]), pendulum.distribution(frames[1])
    np.testing.assert_allclose(pendulum.predict(frames[1]), policy.action(policy.mode()), atol=1e-7)
    assert pendulum.value() == value
    state, stacked = pendulum.state.agent, np.hstack([frames[[0, 0]], frames])
    steps = jax.vmap(jaxrl.types.TimeStep.start)(stacked).replace(first=jnp.array([True, False]))
    memory = RECURRENT.initial_memory(state.spec)
    values = RECURRENT.unroll(state.spec, state.shared["model"].params, memory, steps)[2]
    assert value == pytest.approx(float(values[1]), rel=1e-5)
    with pytest.raises(BadInput, match="not discrete"):
        pendulum.probabilities()


@pytest.mark.parametrize(
    "agent",
    [
        PPO(**SMALL, learning_rate=0.05),
        PQN(**SMALL, learning_rate=0.05),
        NormalizeObservations(
            NormalizeRewards(
                PPO(**SMALL, learning_rate=0.05, scale_rewards=False, scale_observations=False)
            )
        ),
    ],
    ids=["ppo", "pqn", "wrapped"],
)
def test_the_value_is_in_the_units_of_the_rewards(agent):
    policy = trained(agent, Clock(limit=2, terminal=True, reward=100.0), 6000)
    np.testing.assert_allclose(policy.value([[0], [1]]), [200, 100], rtol=0.1)


@pytest.mark.parametrize("kind", [PPO, PQN])
def test_samples_follow_the_probabilities_and_the_mask(kind):
    policy = trained(kind(**SMALL, learning_rate=0.1), Quiz(masked=True), 96)
    obs = {"image": np.zeros((12, 12, 1)), "id": 0, "scalar": 100, "action_mask": [1, 1, 0]}
    chances = policy.probabilities(obs)
    assert chances[2] == 0 and chances.sum() == pytest.approx(1)
    batch = {name: np.stack([x] * 2000) for name, x in obs.items()}
    actions = policy.predict(batch, greedy=False)
    np.testing.assert_allclose(np.bincount(actions, minlength=3) / 2000, chances, atol=0.04)
    assert policy.predict(obs) == chances.argmax()
    with pytest.raises(BadInput, match="needs action_mask="):
        policy.predict({name: obs[name] for name in ("image", "id", "scalar")})


def test_several_choices_have_their_probabilities_side_by_side():
    policy = untrained(PPO(**SMALL), Quiz(MultiDiscrete((2, 3))))
    chances = policy.probabilities({"image": np.zeros((12, 12, 1)), "id": 0, "scalar": 100})
    np.testing.assert_allclose(chances, [1 / 2] * 2 + [1 / 3] * 3, atol=0.01)


def test_it_plays_a_gymnasium_environment_in_its_own_terms():
    policy, shop = trained(PPO(**SMALL), jaxrl.make_env(Shop)), Shop()
    rows = policy.rollout(2)
    assert rows["obs"]["day"].tolist() == [1, 2, 1, 2]
    assert rows["reward"].tolist() == rows["action"]["price"].tolist()
    obs = shop.reset()[0]
    assert shop.step(policy.predict(obs))[1] == 5 + policy.probabilities().argmax()
    np.testing.assert_allclose(
        policy.predict(rows["obs"])["order"], rows["action"]["order"], rtol=1e-6
    )
    with pytest.raises(BadInput, match=r"obs\.day is outside"):
        policy.predict(obs | {"day": 0})


def test_it_takes_envpools_own_images():
    envpool = pytest.importorskip("envpool")
    policy = untrained(PPO(**SMALL), jaxrl.make_env("envpool:MiniGrid-Empty-5x5-v0"))
    obs = envpool.make_gymnasium("MiniGrid-Empty-5x5-v0", num_envs=2).reset()[0]
    assert policy.probabilities(obs).shape == (2, 7)
    assert policy.predict(select(obs, 0)) == policy.rollout(max_length=1)["action"][0]


def test_only_the_value_needs_privileged_entries():
    env = jaxrl.make_env("Pendulum-v1", randomize={"m": (0.5, 2)}, observe_randomized=True)
    policy = trained(SAC(hidden_sizes=(4,), replay_size=64, batch_size=4), env, 16)
    seen = {"obs": [1, 0, 0]}
    assert policy.predict(seen) == policy.predict(seen | {"privileged": [2]})
    assert policy.value() != policy.value(seen | {"privileged": [1]})
    with pytest.raises(BadInput, match="needs the privileged entry"):
        policy.value(seen)


def test_a_team_has_a_row_for_each_agent():
    policy = untrained(RECURRENT, jaxrl.make_env("PredatorPrey-easy"))
    rows = policy.rollout(max_length=2)
    np.testing.assert_array_equal(policy.predict(select(rows["obs"], 0)), rows["action"][0])
    np.testing.assert_array_equal(policy.probabilities().argmax(-1), rows["action"][0])
    assert policy.value().shape == rows["reward"][0].shape == (3,)


def test_an_agent_that_only_acts_says_so():
    policy = untrained(Feudal(), Clock())
    assert policy.predict([0]) in (0, 1)
    with pytest.raises(BadInput, match="Feudal gives only actions"):
        policy.value()


@pytest.mark.parametrize(
    ("obs", "others", "message"),
    [
        (np.zeros(4), {}, r"shape \(4,\), but must have \(3,\)"),
        ([[0, 0, 0], [0, np.nan, 0]], {}, "Row 1 of obs holds a NaN"),
        ((np.zeros(3), {}), {}, "Row 1 of obs has shape"),
        ("text", {}, "array of numbers"),
        (np.zeros(3), {"action_mask": [1]}, "has no action_mask"),
        (np.zeros(3), {"first": [True, True]}, "first has shape"),
        (np.zeros((2, 3)), {}, "Call `reset`"),
    ],
)
def test_bad_input_is_named(pendulum, obs, others, message):
    pendulum.reset()
    pendulum.predict(np.zeros(3))
    with pytest.raises(BadInput, match=message):
        pendulum.predict(obs, **others)


def test_a_saved_state_is_a_run_folder_like_any_other(pendulum, tmp_path, capsys):
    folder, agent, env = tmp_path / "saved", pendulum.agent, pendulum.env
    summary = runs.save(agent, pendulum.state, env, folder, eval_episodes=2)
    assert [run["status"] for run in summary["runs"]] == ["finished"]
    assert capsys.readouterr().err == ""
    jax.tree.map(np.testing.assert_array_equal, jaxrl.load(folder), (agent, pendulum.state))
    jax.tree.map(
        np.testing.assert_array_equal, *(x.rollout(seed=0) for x in (Policy.load(folder), pendulum))
    )
    assert main(["eval", str(folder), "--episodes", "2"]) == 0
    assert main(["export", str(folder), "--out", str(tmp_path / "policy.jax")]) == 0
    config = folder / "config.toml"
    runs.run(None, None, tmp_path / "tuned", config=config, init_from=folder, learning_rate=0)
    weights = (jaxrl.load(x)[1].agent.shared["model"].params for x in (folder, tmp_path / "tuned"))
    jax.tree.map(np.testing.assert_array_equal, *(each["policy"] for each in weights))
    runs.resume(folder, steps=72, quiet=True)
    assert tiny.rows(folder)[-1]["update"] == "3"
    with pytest.raises(BadInput, match="holds a run already"):
        runs.save(agent, pendulum.state, env, folder)


def test_an_environment_is_known_by_name_only_if_its_options_are_plain():
    named, other = (jaxrl.make_env("Pendulum-v1", g=g) for g in (9.0, np.float32(9)))
    assert recipe_of(named) == ("Pendulum-v1", {"g": 9.0})
    assert recipe_of(other)[0] is other


def test_seeds_from_vmap_are_saved_together_and_a_wrong_agent_is_refused(tmp_path):
    agent, env = PPO(**SMALL), Lottery()
    states = jax.vmap(lambda key: jaxrl.train(agent, env, key, 24)[0])(jax.random.split(KEY))
    with pytest.raises(BadInput, match="does not suit"):
        runs.save(agent.replace(hidden_sizes=(5,)), states, env, tmp_path / "no")
    assert not (tmp_path / "no").exists()
    runs.save(agent, states, env, tmp_path / "two", seed=7)
    assert [run["seed"] for run in tiny.summary(tmp_path / "two")["runs"]] == [7, 8]
    loaded = jaxrl.load(tmp_path / "two", run=1, env=env)[1]
    jax.tree.map(np.testing.assert_array_equal, loaded, select(states, 1))
