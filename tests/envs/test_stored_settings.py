"""What a config records of an environment, and what an older config means today."""

import gymnasium
import numpy as np
import pytest
import tomli_w

from jaxrl import make_env
from jaxrl.agents import PPO
from jaxrl.runs.config.layers import read_config, resolve
from jaxrl.settings import static
from tests.probes import Clock

TOKEN = "hunter2"


def sim(token=TOKEN, g=10.0):
    return gymnasium.make("Pendulum-v1", g=g)


class Remote(Clock):
    token: str = static(TOKEN, "The simulator's password.")


@pytest.mark.parametrize(
    "source", [sim, f"{__name__}:sim", "gymnasium:Remote-v0", Remote, Remote()], ids=range(5)
)
def test_of_a_users_code_only_what_was_passed_is_recorded(source, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Remote-v0", sim)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    passed = {"limit": 7} if source in (Remote, Remote()) else {"g": 7.0}
    config = resolve("ppo", source, flags={"env_options": passed})
    text = config.with_env_defaults(config.make_env({})).to_toml()
    assert TOKEN not in text and tomli_w.dumps(passed) in text


class Connected(PPO):
    token: str = static(TOKEN, "The teacher's password.")
    login: tuple[str, ...] = static(("me", TOKEN), "Its database's.")


@pytest.mark.parametrize("agent", [Connected, Connected(), f"{__name__}:Connected"], ids=range(3))
def test_the_text_of_a_users_agent_is_recorded_only_if_it_was_passed(agent):
    assert TOKEN not in resolve(agent, "CartPole-v1").to_toml()
    assert 'token = "mine"' in resolve(agent, "CartPole-v1", flags={"token": "mine"}).to_toml()


@pytest.mark.parametrize(("agent", "shown"), [("feudal", True), ("ppo", None)])
def test_an_older_agent_with_no_critic_of_its_own_sees_what_it_saw(agent, shown, tmp_path):
    table = stored(tmp_path, agent=agent, env="playground:Go1JoystickFlatTerrain")
    config = resolve(None, None, file=table, tuned=False)
    assert config.env_options.get("actor_sees_privileged") is shown


def test_what_an_object_was_given_is_recorded():
    def recorded(env):
        return resolve("ppo", env).with_env_defaults(env).env_defaults

    assert recorded(Remote(limit=7)) == {"limit": 7, "made_of": "Remote[(1,),()]"}
    assert recorded(make_env("CartPole-v1", gravity=5.0))["gravity"] == 5.0


def stored(folder, format=2, **table):
    (folder / "config.toml").write_text(tomli_w.dumps({"format": format, "agent": "ppo"} | table))
    return read_config(folder / "config.toml")


@pytest.mark.parametrize(
    ("env", "then", "now"),
    [
        ("CartPole-v1", 1, "none"),
        ("CartPole-v1", 3, 3),
        ("playground:PandaRobotiqPushCube", 1, "none"),
        ("playground:PandaRobotiqPushCube", 4, 16),
    ],
)
def test_an_older_run_keeps_its_action_repeat(env, then, now, tmp_path):
    table = stored(tmp_path, env=env, action_repeat=then, sweep={"action_repeat": [then]})
    assert table["action_repeat"] == now
    assert table["sweep"]["action_repeat"] == [then * 4 if "Panda" in env else then]
    assert stored(tmp_path, 3, env=env, action_repeat=then)["action_repeat"] == then


DRAWN = {"randomize.g": [1, 2], "observe_randomized": True}


@pytest.mark.parametrize(
    ("table", "shown"),
    [
        ({"env": "Pendulum-v1", "env_options": DRAWN}, True),
        ({"env": "envpool:Go1JoystickFlatTerrain-v1"}, True),
        ({"env": "mine:make", "env_defaults": {"task_name": "Go1Getup"}}, True),
        ({"env": "playground:Go1JoystickFlatTerrain"}, None),
        ({"env": "envpool:Pong-v5"}, None),
    ],
)
def test_an_older_actor_keeps_its_inputs(table, shown, tmp_path):
    assert stored(tmp_path, **table).get("env_options", {}).get("actor_sees_privileged") == shown


@pytest.mark.parametrize("is_physics", [False, True])
def test_a_checkpoint_tells_that_a_factory_showed_its_draws(is_physics, tmp_path):
    names = ["latest/timestep/obs/privileged", *["latest/env_state/0/obs/privileged"] * is_physics]
    (folder := tmp_path / "checkpoints" / "group-0" / "2").mkdir(parents=True)
    np.savez(folder / "environments.npz", **dict.fromkeys(names, 0))
    assert ("env_options" in stored(tmp_path, env="mine:make")) != is_physics


def test_an_older_run_keeps_its_limits_and_passes_no_secret_on(tmp_path):
    assert stored(tmp_path, env="jaxmarl:hopper_3x1")["terminal_limit"] is True
    tables = {"env_options": {"height": 9}, "env_defaults": {"max_steps": 250}}
    grid = stored(tmp_path, env="xminigrid:MiniGrid-DoorKey-5x5", **tables)
    assert grid["env_options"] == {"height": 9, "max_steps": 250}
    own = stored(tmp_path, env="mine:make", env_defaults={"token": TOKEN, "g": 3.0})
    assert own["env_defaults"] == {"g": 3.0}
