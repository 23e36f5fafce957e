import errno
import os
import shutil
import signal

import chex
import jax
import numpy as np
import pytest
from PIL import Image

import jaxrl
from jaxrl import runs
from jaxrl.agents import PPO, IC3Net
from jaxrl.runs.config import plan
from jaxrl.runs.execute.group import Group
from jaxrl.runs.store.folder import Folder
from jaxrl.training.trainer import initial_state
from tests import tiny
from tests.probes import Lottery
from tests.tiny import ENV, outcome, rows, train


def events(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder / "tensorboard" / "run-0")).Reload().Scalars(tag)


def stop_at(update, number=signal.SIGTERM):
    return lambda row: row["update"] == update and os.kill(os.getpid(), number)


def test_the_folder_holds_what_the_format_says(finished):
    summary, table = tiny.summary(finished), rows(finished)
    assert {"versions", "device", "compile_seconds", "train_seconds"} < set(summary)
    [run] = summary["runs"]
    assert (summary["format"], run["seed"], run["overrides"], run["status"]) == (
        3,
        0,
        {},
        "finished",
    )
    assert set(run["eval"]) == set(run["eval_greedy"]) == {"return", "length", "number"}
    assert list(table[0])[:4] == ["run", "env_steps", "episode_return", "episode_length"]
    assert [int(row["update"]) for row in table] == [*range(3, 40, 3), 40]
    assert int(table[-1]["env_steps"]) == run["env_steps"] < 960
    assert sorted(os.listdir(finished / "checkpoints" / "group-0")) == ["30", "40"]
    assert Image.open(finished / "curve.png").width > 500


def test_tensorboard_reads_the_same_curve(finished):
    found = [(event.step, event.value) for event in events(finished, "episode_return")]
    expected = [(int(row["env_steps"]), float(row["episode_return"])) for row in rows(finished)]
    np.testing.assert_allclose(found, expected, 1e-6)


def test_a_run_is_jaxrl_train_with_the_same_seed(finished):
    agent, state = jaxrl.load(finished, env=ENV)
    expected, metrics = jaxrl.train(agent, Lottery(), jax.random.key(0), 960)
    chex.assert_trees_all_close(state, expected, atol=1e-5)
    first, counts = rows(finished)[0], metrics["episodes"][:3]
    mean = np.nansum(metrics["episode_return"][:3] * counts) / counts.sum()
    assert (float(first["episode_return"]), int(first["episodes"])) == (
        pytest.approx(mean),
        counts.sum(),
    )
    assert float(first["entropy"]) == pytest.approx(metrics["entropy"][:3].mean())


def test_best_is_the_state_at_the_highest_row(finished):
    top = max(rows(finished), key=lambda row: float(row["episode_return"]))
    assert jaxrl.load(finished, best=True, env=ENV)[1].updates == int(top["update"]) < 40


def test_evaluating_during_training_changes_no_weight_and_picks_the_best(finished, tmp_path):
    train(tmp_path, eval_every=240)
    scored = [row for row in rows(tmp_path) if row["eval_return"] != "nan"]
    assert [int(row["env_steps"]) // 240 for row in scored] == [0, 1, 2, 3, 3]
    assert all(int(row["env_steps"]) % 240 < 24 for row in scored[:-1])
    assert (scored[0]["update"], scored[-1]["update"]) == ("0", "40")
    top = max(reversed(scored), key=lambda row: float(row["eval_return"]))
    assert jaxrl.load(tmp_path, best=True, env=ENV)[1].updates == int(top["update"])
    chex.assert_trees_all_equal(*(jaxrl.load(each, env=ENV)[1] for each in (finished, tmp_path)))


def test_the_config_repeats_the_run(finished, tmp_path):
    runs.run(None, ENV, tmp_path, config=finished / "config.toml", quiet=True)
    assert outcome(tmp_path) == outcome(finished)


def test_a_signal_saves_and_resuming_is_exact(finished, tmp_path):
    summary = train(tmp_path, callback=stop_at(6, signal.SIGINT))
    assert (summary["runs"][0]["status"], rows(tmp_path)[-1]["update"]) == ("interrupted", "6")
    runs.resume(tmp_path, env=ENV, callback=stop_at(21), quiet=True)
    runs.resume(tmp_path, env=ENV, quiet=True)
    assert outcome(tmp_path) == outcome(finished)


def test_tensorboard_has_each_row_once_after_falling_back(finished, copy):
    shutil.rmtree(copy / "checkpoints" / "group-0" / "40")
    runs.resume(copy, env=ENV, quiet=True)
    assert len(events(copy, "entropy")) == len(rows(copy)) == len(rows(finished))


def test_more_steps_extend_a_finished_run(finished, copy):
    with pytest.raises(ValueError, match="done more than 500"):
        runs.resume(copy, env=ENV, steps=500)
    summary = runs.resume(copy, env=ENV, steps=1200, quiet=True)
    assert summary["runs"][0]["status"] == "finished"
    assert rows(copy)[:14] == rows(finished)
    assert [row["update"] for row in rows(copy)[14:]] == ["42", "45", "48", "50"]
    assert Folder(copy).read_table()["steps"] == 1200


def test_a_used_or_live_folder_is_refused(copy):
    with pytest.raises(ValueError, match="holds a run already"):
        train(copy)
    with Folder(copy).locked(), pytest.raises(ValueError, match="Another process"):
        runs.resume(copy, env=ENV)


def test_edited_settings_that_do_not_fit_the_checkpoint_are_named(copy):
    config = copy / "config.toml"
    config.write_text(config.read_text().replace("memory_size = 3", "memory_size = 5"))
    with pytest.raises(ValueError, match=r"settings need agent/model/.* but the checkpoint has"):
        jaxrl.load(copy, env=ENV)


def test_a_signal_ends_the_final_evaluation_and_resume_repeats_it(
    finished, tmp_path, monkeypatch, capsys
):
    with monkeypatch.context() as patch:
        patch.setattr(Group, "evaluate", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert train(tmp_path)["runs"][0]["status"] == "interrupted"
    assert runs.resume(tmp_path, env=ENV)["runs"] == tiny.summary(finished)["runs"]
    assert "has had all its steps" in capsys.readouterr().out


def test_episodes_that_never_end_are_reported(tmp_path, capsys):
    options = {"max_steps_in_episode": 10**6}
    train(tmp_path, env="Pendulum-v1", env_options=options, eval_episodes=2)
    assert "2 of 2 episodes were cut after 100,000 steps" in capsys.readouterr().err


def test_a_name_or_a_class_in_place_of_an_object_is_named(finished):
    (agent, state), key = jaxrl.load(finished, env=ENV), jax.random.key(0)
    with pytest.raises(ValueError, match="make_env"):
        jaxrl.evaluate(agent, state, "CartPole-v1", key)
    with pytest.raises(ValueError, match="is not an agent"):
        jaxrl.train(PPO, jaxrl.make_env(ENV), key, 8)


def test_a_diverged_run_is_saved_and_the_others_finish_untouched(tmp_path, capsys):
    def sweep(name, after):
        changes = {"env": "tests.probes:Poisoned", "sweep": {"env.after": [2.0, after]}}
        return train(tmp_path / name, devices=1, **changes)["runs"]

    (healthy, diverged), (clean, _) = sweep("bad", 0.1), sweep("good", 3.0)
    assert "Run 1 (seed 0) diverged: non-finite reward at update 5" in capsys.readouterr().err
    assert (healthy, diverged["status"]) == (clean, "diverged")
    first = [
        [row for row in rows(tmp_path / name) if row["run"] == "0"] for name in ("bad", "good")
    ]
    assert first[0] == first[1]
    with pytest.warns(match="Run 1 diverged at update 5"):
        _, state = jaxrl.load(tmp_path / "bad", run=1, env="tests.probes:Poisoned")
    chex.assert_tree_all_finite(state)
    assert state.updates == 4
    with np.load(tmp_path / "bad" / "diverged" / "run-1.npz") as batch:
        assert batch["steps.reward"].shape == (7, 4)
        assert np.isnan(batch["steps.reward"]).any()
    assert runs.resume(tmp_path / "bad", env="tests.probes:Poisoned")["runs"] == [healthy, diverged]


def test_each_run_of_a_sweep_matches_that_run_alone(finished, tmp_path):
    sweep = {"epochs": [2, 1], "learning-rate": [1e-2, 2e-3]}
    train(tmp_path, seeds=2, sweep=sweep, callback=stop_at(6), devices=3)
    summary = runs.resume(tmp_path, env=ENV, quiet=True)
    assert Folder(tmp_path).read_groups(8, pytest.fail) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert {run["status"] for run in summary["runs"]} == {"finished"}
    assert summary["runs"][6]["overrides"] == {"epochs": 1, "learning_rate": 2e-3}
    agent, state = jaxrl.load(tmp_path, run=6, env=ENV)
    alone = jaxrl.load(finished, env=ENV)
    assert agent == alone[0]
    chex.assert_trees_all_close(state, alone[1], atol=1e-5)
    assert len(rows(tmp_path)) == 8 * len(rows(finished))


def test_runs_that_do_not_fit_together_go_in_groups(finished, monkeypatch):
    config = Folder(finished).read_config(env=ENV).updated(seeds=5)
    five = plan.list_runs(config)
    each = plan.stage_programs(five, 960, None)[0][1].footprint()
    monkeypatch.setattr(plan, "device_memory", lambda: 5 * each)
    assert [group.numbers for group in plan.make_groups(config, five)] == [[0, 1], [2, 3], [4]]


def test_a_checkpoint_from_four_devices_resumes_on_two_and_on_one(tmp_path):
    settings = {"minibatches": 1, "optimizer": "sgd", "memory": "none"}
    train(tmp_path / "one", **settings)
    train(tmp_path / "four", devices=4, callback=stop_at(12), **settings)
    runs.resume(tmp_path / "four", env=ENV, devices=2, callback=stop_at(24), quiet=True)
    runs.resume(tmp_path / "four", env=ENV, devices=1, quiet=True)
    states = (jaxrl.load(tmp_path / name, env=ENV)[1] for name in ("one", "four"))
    chex.assert_trees_all_close(*states, atol=1e-5)


def test_an_agent_from_python_must_be_given_again(tmp_path):
    class Own(PPO):
        pass

    agent = Own(num_envs=2, rollout_length=4, hidden_sizes=(), epochs=1, minibatches=1)
    runs.run(agent, Lottery(), tmp_path, steps=16, quiet=True, tensorboard=False, eval_episodes=2)
    with pytest.raises(ValueError, match="pass agent="):
        jaxrl.load(tmp_path, env=Lottery())
    assert jaxrl.load(tmp_path, env=Lottery(), agent=agent)[0] == agent


@pytest.mark.parametrize("reset_slots", [False, True])
def test_an_export_takes_the_labels_that_its_agent_acts_on(tmp_path, reset_slots):
    agent = IC3Net(num_envs=1, hidden_size=4, reset_slots=reset_slots)
    env = jaxrl.make_env("TrafficJunction-easy")
    shapes = jax.eval_shape(initial_state, agent, env, jax.random.key(0))
    state = jax.tree.map(lambda x: np.full(x.shape, 0.1).astype(x.dtype), shapes)
    policy = runs.export(agent, state, tmp_path / "policy")
    keywords = jax.tree.unflatten(policy.in_tree, policy.in_avals)[1]
    assert list(keywords.get("labels", {})) == ["completed"] * reset_slots


def test_a_format_1_folder_opens_whole(tmp_path):
    folder = shutil.copytree(tiny.ROOT / "tests" / "runs" / "format-1", tmp_path / "run")
    stored, logged = tiny.summary(folder)["runs"][1], rows(folder)
    agent, state = jaxrl.load(folder, run=1)
    assert (int(state.env_steps), agent.rollout_length) == (stored["env_steps"], 6)
    key = jax.random.fold_in(jax.random.key(1), state.updates)
    scores = jaxrl.evaluate(agent, state, jaxrl.make_env("CartPole-v1"), key, 8, greedy=True)
    assert scores["return"].mean() == stored["eval_greedy"]["return"]
    assert runs.resume(folder, steps=1200, quiet=True)["runs"][1]["env_steps"] > stored["env_steps"]
    assert rows(folder)[: len(logged)] == logged


def test_a_run_goes_on_only_in_its_own_environment(copy):
    with pytest.raises(ValueError, match="cannot go on with CartPole-v1"):
        runs.resume(copy, env="CartPole-v1")
    runs.resume(copy, env=Lottery(), quiet=True)
    assert Folder(copy).read_table()["env"] == ENV


def test_a_read_error_deletes_nothing(copy, monkeypatch):
    def failing(_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr("jaxrl.runs.store.checkpoints._checksum", failing)
    with pytest.raises(OSError, match="Input/output"):
        runs.resume(copy, env=ENV)
    assert (copy / "checkpoints" / "group-0" / "40").exists()


def test_a_failed_resume_keeps_the_results_of_later_groups(tmp_path):
    before = train(tmp_path, seeds=2, wave_size=1)["runs"]
    for file in tmp_path.glob("checkpoints/group-1/*/checksum"):
        file.unlink()
    with pytest.raises(ValueError, match="damaged"):
        runs.resume(tmp_path, env=ENV)
    assert tiny.summary(tmp_path)["runs"] == before


def test_an_environment_may_keep_a_key_in_its_state(tmp_path):
    class Keeper(Lottery):
        def reset(self, key, progress):
            state, row = super().reset(key, progress)
            return (state, key), row

        def step(self, state, action, key, progress):
            inner, row = super().step(state[0], action, key, progress)
            return (inner, jax.random.split(state[1])[0]), row

    assert train(tmp_path, env=Keeper(), steps=48, memory="none")["runs"][0]["status"] == "finished"
    assert jaxrl.load(tmp_path, env=Keeper())[1].updates == 2
