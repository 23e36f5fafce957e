import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import serialization

import jaxrl
from jaxrl.agents import A2C, AGENTS, PPO, WRAPPERS, NormalizeRewards
from jaxrl.settings import settings_of
from tests.probes import Clock, Lottery, Tally

SETTINGS = settings_of(PPO)


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        *(("num_envs", text, 10**6) for text in ("1e6", "1_000_000", " 1000000", 1e6, 10**6)),
        ("gamma", 1, 1.0),
        ("max_grad_norm", "None", None),
        ("hidden_sizes", "32, 16", (32, 16)),
        ("hidden_sizes", [32], (32,)),
        ("hidden_sizes", "", ()),
        ("memory", "LSTM", "lstm"),
        ("memory", "none", "none"),
        ("squash", "True", True),
    ],
)
def test_text_and_toml_values_parse_alike(name, written, value):
    parsed = SETTINGS[name].parse(written)
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize(
    ("agent", "words"),
    [
        (PPO(gamma=1.5), "gamma is 1.5, but must be at most 1"),
        (PPO(learning_rate=float("nan")), "learning_rate is nan, but must be a finite"),
        (PPO(learning_rate=np.float32("inf")), "learning_rate is inf"),
        (PPO(learning_rate="1e-3"), "must be written 0.001"),
        (PPO(num_envs=2.5), "whole number"),
        (PPO(num_envs=True), "must be a number"),
        (PPO(num_envs=8.0), "must be written 8"),
        (PPO(hidden_sizes=[8, 0]), "at least 1"),
        (PPO(memory="lsmt"), "Did you mean 'lstm'"),
        (PPO(gamma=np.array([0.9, 0.99])), "jax.vmap"),
        (NormalizeRewards(PPO(clip=-1)), "clip is -1"),
        (PPO(num_envs=1, rollout_length=5, minibatches=2), "5 rows .* into 2 minibatches"),
        (PPO(num_envs=3, memory="gru"), "3 environments, which memory keeps whole, .* 4 mini"),
        (PPO(num_envs=10**9), "GiB of memory"),
        (PPO(hidden_sizes=(10**6, 10**6)), "GiB of memory"),
        (PPO(torso="conv"), "needs a .height, width, channels. observation"),
        (PPO(module=nn.BatchNorm(use_running_average=False)), "argument `train`"),
        (PPO(squash=True), "bounded Box"),
        (A2C(shared_network=True, value_learning_rate=0.1), "one optimiser"),
    ],
)
def test_bad_settings_are_a_value_error(agent, words):
    with pytest.raises(ValueError, match=words):
        jaxrl.train(agent, Clock(), jax.random.key(0), 100)


def test_floats_are_leaves_and_the_rest_is_static():
    for cls in (*AGENTS.values(), *WRAPPERS.values()):
        for name, setting in settings_of(cls).items():
            assert setting.is_traced == (setting.kind in (float, float | None)), name
            assert setting.doc.endswith(".")
            assert "\n" not in setting.doc
    for cls in AGENTS.values():
        assert {"learning_rate", "num_envs", "rollout_length"} <= set(settings_of(cls))


def test_a_wrapper_passes_on_the_settings_that_it_lacks():
    agent = NormalizeRewards(PPO()).replace(learning_rate=0.5, normalize_rewards_clip=3.0)
    assert agent == NormalizeRewards(PPO(learning_rate=0.5), clip=3.0)
    assert (agent.learning_rate, agent.clip) == (0.5, 3.0)


def test_a_float_is_a_new_default_for_a_setting_that_may_be_none():
    class Bold(PPO):
        entropy_weight: float = 0.5

    assert settings_of(Bold)["entropy_weight"].default == 0.5


def test_classes_with_like_settings_never_share_a_compiled_program():
    class Greedy(PPO):
        pass

    # jit's caches tell their keys apart by this equality whenever two hashes share a bucket.
    for one, other in [(Lottery(), Tally()), (PPO(), Greedy())]:
        assert jax.tree.structure(one) != jax.tree.structure(other)
        assert jax.tree.structure(one) == jax.tree.structure(one.replace())


def test_flax_serialises_the_float_settings():
    agent = NormalizeRewards(PPO(gamma=0.5), clip=3.0)
    assert serialization.from_bytes(NormalizeRewards(PPO()), serialization.to_bytes(agent)) == agent
