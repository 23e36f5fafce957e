"""A preset that claims an original's mathematics gives it on every environment, tuned or not."""

import pytest

from jaxrl import presets
from jaxrl.runs.config.layers import resolve

# Between them, these have every tuned preset of the agents below.
ENVS = (
    *("CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0"),
    *("Breakout-MinAtar", "Freeway-MinAtar", "MemoryChain-bsuite", "SparseGrid", "WordRoom"),
    *("MiniPacman-regular", "KeyDoor", "TMaze", "PredatorPrey-easy", "TrafficJunction-medium"),
    *("envpool:Pong-v5", "envpool:HalfCheetah-v4", "envpool:LunarLander-v3"),
)
PLAIN = {"anneal_learning_rate": False, "normalize_observations": False, "normalize_rewards": False}
PLAIN |= {"scale_observations": False, "scale_rewards": False}
ADAM = {"optimizer": "adam", "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
PPO = PLAIN | ADAM | {"clip": 0.2, "value_clip": None, "max_grad_norm": None, "squash": False}
PPO |= {"value_weight": 1, "entropy_weight": 0, "scale_actions": False}

FIXED = {
    ("a2c", "original"): PLAIN
    | ADAM
    | {"gae_lambda": 1, "standardize_advantages": True, "value_weight": 1, "anneal_entropy": True}
    | {"shared_network": False, "deviation": "state", "squash": False},
    ("a2c", "a3c"): PLAIN
    | {"optimizer": "adam", "beta1": 0.9, "beta2": 0.999}
    | {"normalize_rewards": True, "num_envs": 8, "rollout_length": 20, "gamma": 0.99}
    | {"gae_lambda": 0.98, "entropy_weight": 0.01, "anneal_entropy": False, "value_weight": 1}
    | {"max_grad_norm": 40, "hidden_sizes": (256, 256), "activation": "relu", "torso": "auto"}
    | {"memory": "gru", "shared_network": True, "squash": False},
    ("ppo", "monte-carlo"): PPO
    | {"gae_lambda": 1, "standardize_targets": True, "recompute_advantages": True}
    | {"standardize_advantages": False, "minibatches": 8, "deviation": "fixed"},
    ("ppo", "one-step"): PPO
    | {"gamma": 0.99, "gae_lambda": 0.95, "value_target": "one-step", "epochs": 80}
    | {"standardize_targets": False}
    | {"standardize_advantages": True, "num_envs": 8, "rollout_length": 128, "minibatches": 16},
    ("feudal", "original"): PLAIN
    | ADAM
    | {"learning_rate": 3e-4, "num_envs": 4, "rollout_length": 400, "max_grad_norm": 40 / 400}
    | {"reward_clip": 1, "gamma": 0.95, "manager_gamma": 0.99, "gae_lambda": 1}
    | {"worker_target": "n-step", "intrinsic_weight": 0.8, "entropy_weight": 0.01}
    | {"anneal_entropy": False, "worker_value_weight": 1, "manager_value_weight": 1}
    | {"goal_exploration": 0, "normalize_percept": False, "goal_size": 256}
    | {"horizon": 10, "dilation": 10, "embedding_size": 16},
    ("ic3net", "paper"): PLAIN
    | {"optimizer": "rmsprop", "learning_rate": 1e-3, "beta2": 0.97, "epsilon": 1e-6}
    | {"max_grad_norm": None, "gamma": 1, "value_weight": 0.01}
    | {"entropy_weight": 0, "anneal_entropy": False, "gate_entropy": True}
    | {"standardize_advantages": False, "alive_mask": "after", "detach_gap": 10}
    | {"hidden_size": 128, "init_scale": 1, "initial_talk_rate": 0.5, "comm_mode": "avg"},
    ("unreal", "paper"): PLAIN
    | {"learning_rate": 3e-4, "gamma": 0.99, "entropy_weight": 0.01, "value_weight": 0.25},
}
# What an original leaves to its caller, or to the task. Only this may be tuned under a preset.
BUDGET = {"steps", "eval_episodes"}
CALLERS = {"learning_rate", "gamma", "num_envs", "rollout_length", "initial_std"}
LAYERS = {"torso", "hidden_sizes", "activation"}
FREE = {
    ("a2c", "original"): CALLERS | LAYERS | {"entropy_weight"},
    ("a2c", "a3c"): {"initial_std"},
    ("ppo", "monte-carlo"): CALLERS | LAYERS | {"epochs", "shared_network"},
    ("ppo", "one-step"): LAYERS | {"learning_rate", "shared_network", "initial_std"},
    ("feudal", "original"): LAYERS | {"memory_size", "final_rate_share"},
    ("ic3net", "paper"): {"num_envs", "gate"},
    ("unreal", "paper"): {"tasks", "terminal_limit"},
}


@pytest.mark.parametrize(("agent", "preset"), FIXED)
def test_the_fixed_values_hold_on_every_environment(agent, preset):
    fixed = FIXED[agent, preset]
    for env in ENVS:
        values = resolve(agent, env, preset=preset).values
        assert {name: values[name] for name in fixed} == fixed, env


@pytest.mark.parametrize(("agent", "preset"), FIXED)
def test_no_tuned_setting_shows_through_unless_it_is_the_callers(agent, preset):
    pinned = presets.layers(agent, ["an environment with no tuning"], preset)[1][0]
    tuned = [p.settings for p in presets.all_presets() if agent in p.agents and p.name is None]
    showing = {name for settings in tuned for name in settings if "curiosity" not in name}
    assert showing - set(pinned) <= BUDGET | FREE[agent, preset]


def test_a3c_departs_from_the_original_on_cartpole_alone():
    for env in ENVS:
        values = resolve("a2c", env, preset="a3c").values
        expected = (True, 1e-5) if env == "CartPole-v1" else (False, 1e-8)
        assert (values["standardize_advantages"], values["epsilon"]) == expected, env
