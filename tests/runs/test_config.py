import sys

import pytest

from jaxrl.agents import AGENTS, PPO, NormalizeRewards
from jaxrl.presets import all_presets
from jaxrl.runs.config import read_config, resolve
from jaxrl.settings import static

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
        (CLEAN + "format = 2", "Upgrade jaxrl"),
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
    def epochs(env="CartPole-v1", **layers):
        return resolve("ppo", env, **layers).make_agent({}).epochs

    preset, file = {"preset": "one-step"}, {"file": {"epochs": 2}}
    found = epochs("Catch-bsuite"), epochs(), epochs(**preset), epochs(**preset, **file)
    assert (*found, epochs(**preset, **file, flags={"epochs": "3"})) == (4, 8, 80, 2, 3)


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
