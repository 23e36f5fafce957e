import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import BadInput, Policy, runs
from jaxrl.agents import BC, PPO
from jaxrl.agents.imitation import dataset
from jaxrl.testing import Contract
from tests.probes import Clock, Quiz
from tests.runs.test_policy import Shop

KEY = jax.random.key(0)
SMALL = {"num_envs": 4, "rollout_length": 6, "hidden_sizes": (8,), "minibatches": 2}
QUICK = SMALL | {"learning_rate": 0.05}
OBS = np.random.default_rng(0).normal(size=(40, 4))
ROWS = {"obs": OBS, "action": (OBS[:, 0] > 0).astype(int), "first": np.arange(40) % 5 == 0}


class TestContract(Contract):
    agent = BC(**SMALL, dataset=ROWS, optimizer="sgd", memory="gru", memory_size=3)
    env = jaxrl.make_env("CartPole-v1", x_threshold=0.05, max_steps_in_episode=4)
    tested_elsewhere = ("deviation", "squash", "torso", "privileged", "scale_rewards")
    # Its tasks have no dataset, and each reader draws its own episodes.
    test_it_learns_the_best_action = test_learning_keeps_each_environments_rows_together = None


def test_a_policys_rollout_is_cloned_from_its_file(tmp_path):
    env, ppo = jaxrl.make_env(Shop), PPO(**SMALL)
    state = jaxrl.train(ppo, env, KEY, 24)[0]
    shared = jax.tree.map(
        lambda x: x * 100 if x.shape in ((8, 3), (8, 1)) else x, state.agent.shared
    )
    teacher = Policy(ppo, state.replace(agent=state.agent.replace(shared=shared)), env)
    rows = teacher.rollout(32, tmp_path / "rows.npz")
    assert len(set(rows["action"]["price"])) > 1
    agent = BC(**QUICK, dataset=tmp_path / "rows.npz")
    found = Policy(agent, jaxrl.train(agent, env, KEY, 12_000)[0]).predict(rows["obs"])
    assert (found["price"] == rows["action"]["price"]).mean() > 0.9
    assert np.abs(found["order"] - rows["action"]["order"]).mean() < 0.1


def test_memory_is_carried_from_window_to_window():
    """Each episode's action is shown only on its first row, and a window has two of its five."""
    cues = np.repeat([0, 1], 5)
    first = np.arange(10) % 5 == 0
    rows = {"obs": (first * (2 * cues - 1))[:, None], "action": cues, "first": first}
    agent = BC(**QUICK | {"rollout_length": 2}, dataset=rows, memory="gru", memory_size=4)
    policy = Policy(agent, jaxrl.train(agent, Clock(), KEY, 2400)[0])
    assert [policy.predict(*row) for row in zip(rows["obs"], first, strict=True)] == cues.tolist()
    with pytest.raises(BadInput, match="Add the array first"):
        jaxrl.init(agent.replace(dataset={"obs": cues, "action": cues}), Clock(), KEY)


def test_ppo_starts_from_the_clone_which_no_longer_needs_its_dataset(tmp_path):
    obs = np.random.default_rng(0).normal(size=(64, 3))
    np.savez(path := tmp_path / "rows.npz", obs=obs, action=obs[:, 0].clip(-1, 1))
    common = {"quiet": True, "eval_episodes": 1, "eval_max_length": 200, **SMALL}
    runs.run(
        "bc", "Pendulum-v1", tmp_path / "bc", dataset=path, steps=4800, learning_rate=0.05, **common
    )
    path.unlink()
    runs.run(
        "ppo",
        "Pendulum-v1",
        tmp_path / "ppo",
        init_from=tmp_path / "bc",
        steps=1,
        learning_rate=0,
        **common,
    )
    clone, tuned = (Policy.load(tmp_path / name) for name in ("bc", "ppo"))
    assert np.abs(clone.predict(obs)[:, 0] - obs[:, 0].clip(-1, 1)).mean() < 0.1
    np.testing.assert_allclose(tuned.predict(obs), clone.predict(obs), atol=0.1)
    np.testing.assert_allclose(np.exp(tuned.distribution().log_std), BC.initial_std, rtol=1e-5)
    with pytest.raises(BadInput, match="has not trained a critic"):
        clone.value()


def test_a_saved_clone_resumes_also_when_its_dataset_has_moved(tmp_path):
    np.savez(path := tmp_path / "rows.npz", obs=OBS[:, :1], action=ROWS["action"])
    agent, env, folder = BC(**SMALL, dataset=path), Clock(), tmp_path / "run"
    runs.save(agent, jaxrl.train(agent, env, KEY, 24)[0], env, folder)
    assert runs.resume(folder, env=env, steps=48, quiet=True)["runs"][0]["steps"] == 48
    moved = path.rename(tmp_path / "moved.npz")
    assert runs.resume(folder, env=env, steps=72, dataset=moved)["runs"][0]["status"] == "finished"


def changed(name, row, value):
    array = np.array(ROWS[name], float)
    array[row] = value
    return {name: array}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (changed("obs", (17, 2), np.nan), "Row 17 of obs holds a NaN"),
        (changed("obs", 3, 1e300), "Row 3 of obs holds a NaN or an infinity"),
        (changed("action", 5, np.nan), "Row 5 of action holds a NaN"),
        (changed("action", 9, 2), r"Row 9 of action is outside of Discrete\(n=2\)"),
        (changed("action", 9, 0.5), "Row 9 of action is outside"),
        ({"obs": OBS[:, :3]}, r"Row 0 of obs has shape \(3,\), but the environment's have \(4,\)"),
        ({"obs": [*OBS[:6], OBS[6, :2], *OBS[7:]]}, r"Row 6 of obs has shape \(2,\)"),
        ({"action": ROWS["action"][:39]}, "Row 39 has obs, but no action"),
        ({name: x[:0] for name, x in ROWS.items()}, "no rows"),
    ],
)
def test_a_bad_row_is_named(changes, message):
    with pytest.raises(BadInput, match=message):
        jaxrl.init(BC(**SMALL, dataset=ROWS | changes), TestContract.env, KEY)


def test_an_action_that_the_mask_forbids_is_named():
    obs = {"image": np.zeros((2, 12, 12, 1)), "id": [0, 1], "scalar": [1, 2]}
    rows = {"obs": obs, "action": [0, 2], "action_mask": [[1, 1, 0]] * 2}
    with pytest.raises(BadInput, match="Row 1 of action is one that its mask forbids"):
        jaxrl.init(BC(**SMALL, dataset=rows), Quiz(masked=True), KEY)


def test_a_file_as_users_save_it_gives_the_same_rows(tmp_path):
    np.savez(
        path := tmp_path / "a.npz", obs=OBS, action=np.float64(ROWS["action"])[:, None], notes=[{}]
    )
    found, clean = (dataset.Dataset(x).rows(TestContract.env.spec, ()) for x in (path, ROWS))
    jax.tree.map(np.testing.assert_array_equal, found[:2], clean[:2])


def test_a_bad_file_is_refused_before_a_folder_is_made(tmp_path, monkeypatch):
    np.savez(tmp_path / "named.npz", observations=OBS, actions=OBS)
    np.savez(tmp_path / "pickled.npz", obs=np.array([{}, {}]), action=[0, 1])
    np.savez(tmp_path / "large.npz", obs=np.zeros((1000, 4)))
    (tmp_path / "text.npz").write_text("obs,action")
    np.savez_compressed(tmp_path / "damaged.npz", obs=OBS.round(1))
    data = (tmp_path / "damaged.npz").read_bytes()
    (tmp_path / "damaged.npz").write_bytes(data[:60] + bytes(20) + data[80:])
    monkeypatch.setattr(dataset, "MAX_BYTES", 10_000)
    messages = {
        "named": "no array obs",
        "pickled": "not an archive of numeric",
        "large": "over the limit",
    }
    for name, message in (
        messages | {"damaged": "not an archive", "text": "not an archive", "absent": "No such file"}
    ).items():
        with pytest.raises(BadInput, match=f"{name}.npz.*{message}"):
            runs.run("bc", "CartPole-v1", tmp_path / "run", dataset=tmp_path / f"{name}.npz")
    assert not (tmp_path / "run").exists()
