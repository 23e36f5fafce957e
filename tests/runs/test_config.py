import sys
import tomllib

import pytest

from jaxrl.agents import AGENTS, PPO, NormalizeRewards
from jaxrl.presets import all_presets
from jaxrl.runs.config.layers import read_config, resolve
from jaxrl.runs.config.run_settings import LATER
from jaxrl.settings import inherited, static, traced

CLEAN = 'agent = "ppo"\nenv = "CartPole-v1"\nsteps = 1000000\nlearning_rate = 0.002\n'


def from_text(tmp_path, text, **options):
    (tmp_path / "config.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return resolve(None, None, file=read_config(tmp_path / "config.toml"), **options)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff# réglages\r\n" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("1000000", "1e6"),
        CLEAN.replace("1000000", "1_000_000"),
        CLEAN.replace("1000000", '"1e6"'),
        CLEAN.replace("learning_rate", "learning-rate").rstrip(),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(tmp_path, text):
    assert from_text(tmp_path, text) == from_text(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN + "gama = 0.9", "Did you mean 'gamma'"),
        (CLEAN + "learning-rate = 0.1", "given twice"),
        (CLEAN + "gamma = 0,9", "not valid TOML.*line 5"),
        (CLEAN + "gamma = nan", "finite"),
        (CLEAN + "gamma = [1]", "must be a number"),
        (CLEAN + "sweep = 3", "must be a table"),
        (CLEAN + "[sweep]\ngamma = 0.9", "list of values"),
        (CLEAN + "format = 4", "Upgrade jaxrl"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        (CLEAN + "#" * 10**6, "limit of 1 MB"),
        ("", "No environment"),
    ],
    ids=lambda value: str(value)[-16:],
)
def test_a_bad_file_is_named(tmp_path, text, words):
    with pytest.raises(ValueError, match=words):
        from_text(tmp_path, text)


def test_a_file_never_runs_the_code_that_it_names(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("make = None")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="give it again with --env"):
        from_text(tmp_path, CLEAN.replace("CartPole-v1", "planted:make"))
    with pytest.raises(ValueError, match="give it again with --agent"):
        from_text(tmp_path, CLEAN.replace("ppo", "planted:make"))
    assert "planted" not in sys.modules


def test_an_agent_of_ones_own_may_not_take_a_name_that_runs_use():
    class Clashing(PPO):
        steps: int = static(3, "Planning steps.")

    with pytest.raises(ValueError, match="Clashing has a setting steps"):
        resolve(Clashing, "CartPole-v1")


def test_later_layers_win():
    def epochs(env="Breakout-MinAtar", **layers):
        return resolve("ppo", env, **layers).make_agent({}).epochs

    preset, file = {"preset": "one-step"}, {"file": {"epochs": 5}}
    found = epochs("Catch-bsuite"), epochs(), epochs(**preset), epochs(**preset, **file)
    assert (*found, epochs(**preset, **file, flags={"epochs": "3"})) == (4, 2, 80, 5, 3)


def test_a_flag_wins_over_a_files_environment_option():
    file = {"env_options": {"frame_stack": 4}}
    config = resolve("ppo", "CartPole-v1", file=file, flags={"frame_stack": 2})
    assert config.make_env({}).spec.obs.shape == (8,)


def test_an_agent_object_keeps_its_settings_through_a_file(tmp_path):
    agent = NormalizeRewards(PPO(max_grad_norm=None, hidden_sizes=(3,)), clip=2.0)
    options = {"note": 'a "quoted"\n[line]'}
    config = resolve(agent, "CartPole-v1", flags={"env_options": options})
    again = from_text(tmp_path, config.to_toml())
    assert (again.make_agent({}), again.env_options) == (agent, options)


def test_every_preset_names_real_settings():
    for preset in all_presets():
        for agent in preset.agents:
            config = resolve(agent, "CartPole-v1", file=preset.settings, tuned=False)
            assert type(config.prototype) is AGENTS[agent]


class Mine(PPO):
    pass


class Patient(Mine):
    epochs: int = inherited(PPO, "epochs", 3)


@pytest.mark.parametrize("agent", [Mine, f"{__name__}:Mine"])
@pytest.mark.parametrize("preset", [None, "one-step"])
def test_a_subclass_takes_its_parents_presets(agent, preset):
    mine, ppo = (resolve(each, "Breakout-MinAtar", preset=preset).values for each in (agent, "ppo"))
    assert mine == ppo != resolve("ppo", "Breakout-MinAtar", tuned=False).values


def test_a_setting_that_a_subclass_redeclares_wins_over_the_tuned_preset():
    ppo = resolve("ppo", "Breakout-MinAtar").values
    assert resolve(Patient, "Breakout-MinAtar").values == ppo | {"epochs": 3} != ppo
    assert resolve(Patient, "Breakout-MinAtar", preset="one-step").values["epochs"] == 80


def stored(env, **flags):
    config = resolve("ppo", env, flags=flags)
    table = tomllib.loads(config.with_env_defaults(config.make_env({})).to_toml())
    return {name: value for name, value in table.items() if name != "format"}


@pytest.mark.parametrize(
    ("env", "some"),
    [
        ("CartPole-v1", {"gravity": 9.8, "max_steps_in_episode": 500}),
        ("Catch-bsuite", {"rows": 10}),
        ("TrafficJunction-easy", {"cars": 5}),
        ("gymnasium:Pendulum-v1", {"g": 10.0, "max_episode_steps": 200}),
        ("envpool:CartPole-v1", {"max_episode_steps": 500}),
    ],
)
def test_a_stored_config_holds_the_environments_defaults(env, some, capsys):
    if env.startswith("envpool"):
        pytest.importorskip("envpool")
    table = stored(env)
    assert some.items() <= table["env_defaults"].items()
    assert resolve("ppo", env, file=table).env_options == table["env_options"]
    assert capsys.readouterr().err == ""


def test_a_default_that_has_changed_since_is_kept_but_only_for_that_environment(capsys):
    table = stored("CartPole-v1", env_options={"max_steps_in_episode": 7})
    assert "max_steps_in_episode" not in table["env_defaults"]
    table["env_defaults"] |= {"gravity": 5.0, "tau": "0.02", "gone": 1}
    heavy = resolve(None, None, file=table, flags={"env_options": {"masscart": 2.0}})
    params = heavy.make_env({}).params
    assert (params.gravity, params.total_mass) == (5.0, 2.1)
    gone, changed = capsys.readouterr().err.splitlines()
    assert "has no option gone" in gone
    assert "default of gravity in CartPole-v1 is 9.8" in changed
    assert resolve(None, "Acrobot-v1", file=table).env_options == {"max_steps_in_episode": 7}


@pytest.mark.parametrize("name", LATER)
def test_an_agent_keeps_a_setting_whose_name_runs_took_later(name):
    own = {"__annotations__": {name: float}, name: traced(0.5, "The agent's own.")}
    config = resolve(type("Mine", (PPO,), own), "CartPole-v1", flags={name: 0.25, "devices": 1})
    config = config.updated(tuning="plain", auto_devices=True)
    assert getattr(config.make_agent({}), name) == 0.25
    assert (config.run.tuning, config.run.auto_devices, config.run.track) == ("plain", True, None)
    assert f"\nrun_{name} = " in config.to_toml()


@pytest.mark.parametrize("options", [{"randomize.g": [1, 2]}, {"randomize": {"g": [1, 2]}}])
def test_a_recorded_default_gives_way_to_a_range(options):
    file = {"env": "Pendulum-v1", "env_options": options, "env_defaults": {"g": 3.0}}
    assert resolve("ppo", None, file=file).env_options == options


def test_a_preset_for_other_environments_names_each_once():
    with pytest.raises(ValueError, match=r"is for MiniPacman-\*, MiniPacman-avoid, "):
        resolve("i2a", "CartPole-v1", preset="small")
