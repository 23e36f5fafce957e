"""`init_from` and `reuse` never put weights into another function. Nothing here compiles."""

import pytest

from jaxrl import BadInput, runs
from jaxrl.agents import PPO
from jaxrl.runs.config.layers import resolve
from jaxrl.runs.store.network_settings import with_network_settings
from jaxrl.settings import static, traced


class Own(PPO):
    gain: float = traced(1.0, "Multiplies the observation.")
    horizon: int = static(1, "Has no part in acting.")

    def act(self, state, memory, timestep, *others):
        return super().act(state, memory, timestep.replace(obs=self.gain * timestep.obs), *others)


def stored(folder, agent, env="Pendulum-v1", **flags):
    (folder / "config.toml").write_text(resolve(agent, env, flags=flags).to_toml())


def taken(agent, env="Pendulum-v1", **flags):
    return with_network_settings(resolve(agent, env, flags=flags, tuned=False)).values


@pytest.mark.parametrize(
    ("agent", "name", "value"),
    [
        ("ppo", "activation", "relu"),
        ("ppo", "activation", "tanh"),
        ("a2c", "squash", True),
        ("ppo", "normalize_observations", True),
        ("ppo", "scale_images", True),
        ("sac", "observation_clip", 3.0),
        ("ppo", "initial_std", 0.125),
        ("pqn", "scale_rewards", False),
        ("ic3net", "comm_mode", "sum"),
        ("feudal", "horizon", 3),
        (Own, "gain", 2.0),
    ],
)
def test_a_setting_of_the_network_comes_with_its_weights(agent, name, value, tmp_path):
    stored(tmp_path, agent, **{name: value}, learning_rate=0.125)
    values = taken(agent, init_from=str(tmp_path))
    assert values[name] == value
    assert values["learning_rate"] != 0.125


@pytest.mark.parametrize(
    ("agent", "flags"),
    [
        ("ppo", {"activation": "tanh"}),
        ("ppo", {"sweep": {"activation": ["relu", "tanh"]}}),
        (PPO(activation="tanh"), {}),
    ],
)
def test_another_value_that_was_asked_for_is_refused(agent, flags, tmp_path):
    stored(tmp_path, "ppo", activation="relu")
    with pytest.raises(BadInput, match=r"activation is tanh, but .* trained with relu"):
        runs.run(agent, "Pendulum-v1", tmp_path / "run", init_from=tmp_path, **flags)
    assert not (tmp_path / "run").exists()


def test_the_deviation_and_the_critics_units_give_way_to_the_user(tmp_path):
    stored(tmp_path, "ppo", initial_std=0.125, scale_rewards=False, standardize_targets=False)
    values = taken("ppo", initial_std=2.0, scale_rewards=True, init_from=str(tmp_path))
    assert (values["initial_std"], values["scale_rewards"]) == (2.0, True)
    assert not values["standardize_targets"]


def test_a_users_setting_that_acting_does_not_read_may_differ(tmp_path):
    stored(tmp_path, Own, horizon=5)
    assert taken(Own, horizon=2, init_from=str(tmp_path))["horizon"] == 2


def test_reuse_takes_the_settings_of_the_model_alone(tmp_path):
    stored(tmp_path, "i2a", "MiniPacman-hunt", model_pools_events=True, depth=7)
    values = taken("i2a", "MiniPacman-rush", reuse=str(tmp_path), depth=2)
    assert (values["model_pools_events"], values["depth"]) == (True, 2)
