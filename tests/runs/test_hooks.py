"""What connects a run to others: stopping it, starting from it, and its environment."""

import shutil

import chex
import jax
import optax
import pytest

import jaxrl
from jaxrl import BadInput, runs
from jaxrl.agents import PPO, NormalizeObservations
from jaxrl.runs.execute import runner
from jaxrl.runs.store.checkpoints import Checkpoints
from jaxrl.spaces import Box, Discrete
from jaxrl.types import Spec
from tests import tiny
from tests.probes import Lottery
from tests.tiny import ENV, outcome, rows, train

pytestmark = pytest.mark.usefixtures("quick")


class Wider(Lottery):
    @property
    def spec(self):
        return Spec(Box((1,)), Discrete(3))


def raising(error, update):
    def callback(row):
        if row["update"] == update:
            raise error
        return True

    return callback


def saved(folder):
    return Checkpoints(folder / "checkpoints", 0).restore(pytest.fail).parts("latest", None)


def test_stop_saves_and_evaluates_and_the_run_resumes_exactly(finished, tmp_path):
    [run] = train(tmp_path, callback=raising(runs.Stop, 6))["runs"]
    assert (run["status"], rows(tmp_path)[-1]["update"]) == ("stopped", "6")
    assert run["eval"]["return"] > 0
    with pytest.raises(KeyError, match="mine"):
        runs.resume(tmp_path, env=ENV, quiet=True, callback=raising(KeyError("mine"), 12))
    [run] = tiny.summary(tmp_path)["runs"]
    assert (run["status"], run["eval"]) == ("stopped", None)
    assert saved(tmp_path)["progress"]["updates"] == [12]
    runs.resume(tmp_path, env=ENV, quiet=True)
    assert outcome(tmp_path) == outcome(finished)


def test_stop_on_a_groups_last_row_leaves_the_next_group_alone(tmp_path):
    summary = train(tmp_path, seeds=2, wave_size=1, callback=raising(runs.Stop, 40))
    assert [run["status"] for run in summary["runs"]] == ["finished", "interrupted"]
    assert summary["runs"][1]["env_steps"] == 0


def test_a_tracker_gets_every_row_and_the_end(tmp_path, monkeypatch):
    calls = []

    class Tracking:
        def __init__(self, name, *_):
            calls.append(name)

        write, finish, close = calls.extend, calls.append, lambda _: calls.append("closed")

    monkeypatch.setattr(runner, "Tracking", Tracking)
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(BadInput, match="needs the mlflow extra"):
        train(tmp_path / "run", track="mlflow")
    assert not (tmp_path / "run").exists()
    monkeypatch.undo()
    monkeypatch.setattr(runner, "Tracking", Tracking)
    monkeypatch.setattr(runner, "check_tracker", lambda *_: None)
    train(tmp_path, track="mlflow", callback=raising(runs.Stop, 6))
    summary = runs.resume(tmp_path, env=ENV, quiet=True, track="mlflow")
    assert (calls.count("mlflow"), calls[-2:]) == (2, [summary, "closed"])
    updates = [str(call["update"]) for call in calls if "update" in call]
    assert updates == [row["update"] for row in rows(tmp_path)]


def test_neither_a_folder_nor_a_config_starts_a_tracker(copy, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(runner, "Tracking", lambda *_: pytest.fail("The run was sent."))
    monkeypatch.setattr(runner, "check_tracker", lambda *_: None)
    config = copy / "config.toml"
    config.write_text(config.read_text().replace('track = "none"', 'track = "wandb"'))
    runs.run(None, ENV, tmp_path / "mine", config=config, quiet=True)
    runs.resume(copy, env=ENV, steps=984, quiet=True)
    assert capsys.readouterr().err.count("nothing is sent without --track wandb") == 2
    assert "wandb" not in (tmp_path / "mine" / "config.toml").read_text()


def test_init_from_takes_what_fits_and_starts_the_rest_anew(copy, tmp_path, capsys):
    source, out = saved(copy), tmp_path / "tuned"
    train(out, env=Wider, init_from=copy, learning_rate=0, callback=raising(runs.Stop, 3))
    told, tuned = capsys.readouterr().err, saved(out)
    assert "anew: agent/model/policy/head/logits (kernel is (3, 3) here, (3, 2) there)\n" in told
    weights = [name for name in source["policy"] if "/model/" in name]
    weights = [name for name in weights if "logits" not in name and "/scales/" not in name]
    assert len(weights) > 4
    chex.assert_trees_all_equal(*([x["policy"][name] for name in weights] for x in (source, tuned)))
    rows = "agent/model/scales/observations/rows"
    [steps], seen = tuned["progress"]["env_steps"], source["policy"][rows]
    assert steps <= 72
    assert tuned["policy"][rows] == seen + steps
    assert tuned["policy"]["agent/model/scales/rewards/rows"] == steps
    assert tuned["policy"]["normalize_rewards/rows"] == steps
    assert {x.item() for name, x in tuned["optimizer"].items() if name.endswith(".count")} == {6}
    shutil.rmtree(copy)
    assert runs.resume(out, env=Wider, quiet=True)["runs"][0]["status"] == "finished"


def test_init_from_a_format_1_sweep_gives_each_seed_its_own(tmp_path):
    source = tiny.ROOT / "tests" / "runs" / "format-1"
    settings = {"config": source / "config.toml", "seed": 1, "seeds": 1, "steps": 24}
    runs.run(None, None, tmp_path, init_from=source, learning_rate=0, quiet=True, **settings)
    states = jaxrl.load(source, run=1)[1], jaxrl.load(tmp_path)[1]
    chex.assert_trees_all_equal(*(x.agent.shared["inner"]["inner"]["model"].params for x in states))


def test_init_from_refuses_if_no_weight_fits(finished, tmp_path):
    agent = NormalizeObservations(PPO(hidden_sizes=(5,)))
    with pytest.raises(BadInput, match="None of the agent's weights"):
        runs.run(agent, ENV, tmp_path / "run", init_from=finished)
    assert not (tmp_path / "run").exists()


def test_load_env_gives_each_runs_options_and_wrappers(tmp_path):
    (tmp_path / "config.toml").write_text(
        'agent = "gone:Agent"\nenv = "CartPole-v1"\nseeds = 2\nframe_stack = 3\nits_own = 1\n'
        '[env_options]\ntau = 0.5\n[sweep]\n"env.gravity" = [1.0, 2.0]\nits_own = [1]\n'
    )
    expected = jaxrl.make_env("CartPole-v1", frame_stack=3, tau=0.5, gravity=2.0)
    found = runs.load_env(tmp_path, run=2)
    assert jax.tree.flatten(found) == jax.tree.flatten(expected)
    with pytest.raises(BadInput, match="Choose from 0 to 3"):
        runs.load_env(tmp_path, run=4)


def test_an_ordinary_run_gets_no_advice(tmp_path, capsys):
    train(tmp_path, callback=raising(runs.Stop, 6))
    assert capsys.readouterr().err == ""


class OwnRule(PPO):
    beta1 = 0.5

    def update_rule(self, learning_rate):
        return optax.lion(learning_rate)


class OwnOptimizer(PPO):
    def make_optimizer(self, progress=0.0):
        return optax.lion(1e-3)


@pytest.mark.parametrize(
    ("agent", "flags", "named"),
    [
        (OwnRule, {"optimizer": "muon", "beta2": 0.9}, "update_rule, so optimizer, beta2 will"),
        (OwnRule, {"sweep": {"weight_decay": [0.1, 0.2]}}, "so weight_decay will"),
        (OwnRule(epsilon=0.1), {}, "so epsilon will"),
        (OwnOptimizer, {"max_grad_norm": 9}, "make_optimizer, so max_grad_norm will"),
        (OwnRule, {"max_grad_norm": 9}, None),
        (OwnRule(), {}, None),
        (PPO, {"optimizer": "muon"}, None),
    ],
)
def test_a_setting_that_an_override_replaces_is_named(
    agent, flags, named, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(runner, "_execute", lambda *_, is_new: None)
    runs.run(agent, "CartPole-v1", tmp_path, **flags)
    told = capsys.readouterr().err
    assert named in " ".join(told.split()) if named else told == ""


def test_a_metric_cannot_replace_a_column_that_locates_its_row(tmp_path):
    class Mine(PPO):
        def policy_loss(self, policy, batch):
            return super().policy_loss(policy, batch), {"update": 0.5}

    train(tmp_path, Mine, steps=72, memory="none")
    [row] = rows(tmp_path)
    assert (row["update"], row["agent_update"]) == ("3", "0.5")
