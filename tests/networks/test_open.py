"""The manual's own cores, heads and critics are under contract."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.agents import A2C, PPO, PQN, SAC
from jaxrl.networks.heads import PolicyHead, ValueHead
from jaxrl.networks.memory import OwnCore
from jaxrl.networks.mingru import MinGRU
from jaxrl.networks.torsos import Torso
from jaxrl.networks.towers import ActorCriticNetwork, Tower
from jaxrl.testing import Contract
from jaxrl.tuning.choice import default_for, using
from tests.probes import Clock
from tests.test_docs import examples
from tests.tiny import ROOT

manual = {"__name__": __name__}
exec(examples(ROOT / "docs/how-to/network.md"), manual)

KEY = jax.random.key(0)
SMALL = {"num_envs": 8, "rollout_length": 6, "hidden_sizes": (12,), "epochs": 2, "minibatches": 2}
REPLAY = {"batch_size": 8, "replay_size": 64, "random_steps": 0, "gradient_steps": 2}
PENDULUM = jaxrl.make_env("Pendulum-v1", max_steps_in_episode=4)


class OfAPart(Contract):
    """The settings belong to the agent, whose own contract checks them."""

    test_every_float_setting_changes_the_result = None
    test_every_other_setting_changes_the_program = None


class TestCell(OfAPart):
    agent = manual["with_cell"].replace(**SMALL)


class TestMinGRU(OfAPart):
    agent = PPO(**SMALL, memory="mingru", memory_size=8)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_mingru_over_a_window_follows_its_equations_step_by_step(platform):
    rng, core = np.random.default_rng(0), MinGRU(3)
    x, first = rng.normal(size=(11, 3)).astype("f"), np.isin(np.arange(11), [4, 5, 9])
    memory = tuple(rng.normal(size=(2, 3)).astype("f"))
    with using(default_for(platform)):
        (end, outputs), variables = jax.jit(core.init_with_output)(KEY, memory, x, first)
    hidden = list(memory)
    for row, is_first, found in zip(x, first, outputs, strict=True):
        for layer, dense in enumerate(variables["params"].values()):
            gate, candidate = np.split(row @ dense["kernel"] + dense["bias"], 2)
            z = 1 if is_first else 1 / (1 + np.exp(-gate - np.linspace(1, -4, 3)))
            row = row + (0 if is_first else 2 * hidden[layer])
            hidden[layer] = (1 - z) * hidden[layer] + z * candidate
        np.testing.assert_allclose(found, row, atol=1e-5)
    np.testing.assert_allclose(end, hidden, atol=1e-5)


class TestAttention(OfAPart):
    agent = manual["with_attention"].replace(**SMALL)


class TestAuxiliaryHead(OfAPart):
    agent = manual["PredictsReturns"](**SMALL)


class TestBeta(OfAPart):
    agent, env = manual["with_beta"].replace(**SMALL), PENDULUM


class TestSacModule(OfAPart):
    agent = manual["sac"].replace(**REPLAY, hidden_sizes=(12,), critics=1)


class TestSacCritic(OfAPart):
    agent = manual["OwnCritic"](**REPLAY, hidden_sizes=(12,))


class TestPqnModuleAndCore(OfAPart):
    agent = manual["pqn"].replace(**SMALL, core=nn.GRUCell(8))


class ThroughMethods(PPO):
    """Its memory shows in no setting."""

    def network(self, spec):
        def tower(head):
            return Tower(Torso(spec.obs, (12,)), OwnCore(nn.GRUCell(8)), head)

        return ActorCriticNetwork(tower(PolicyHead(spec.action)), tower(ValueHead()))

    def initial_memory(self, spec):
        return jnp.zeros(8), jnp.zeros(8)


def contract(agent, **others):
    return type("Case", (Contract,), {"agent": agent, **others})()


@pytest.mark.learning
@pytest.mark.parametrize(("agent", "length"), [(ThroughMethods(), 5), (PPO(memory="mingru"), 30)])
def test_it_learns_to_remember(agent, length):
    env = jaxrl.make_env("MemoryChain-bsuite", memory_length=length)
    state, _ = jaxrl.train(agent, env, KEY, 150_000)
    assert jaxrl.evaluate(agent, state, env, KEY, greedy=True)["return"].mean() > 0.9


def test_a_core_whose_rows_are_shuffled_is_caught(monkeypatch):
    contract(ThroughMethods(**SMALL)).test_learning_keeps_each_environments_rows_together()

    def single_rows(batch, memory):
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), batch), 0

    monkeypatch.setattr("jaxrl.agents.ppo.minibatched", single_rows)
    shuffled = type("Shuffled", (ThroughMethods,), {})(**SMALL)
    with pytest.raises(AssertionError, match="shuffle whole environments"):
        contract(shuffled).test_learning_keeps_each_environments_rows_together()


def test_a_core_that_comes_through_methods_learns_from_the_probabilities_that_acted():
    _, metrics = jaxrl.train(ThroughMethods(**SMALL, learning_rate=0.0), PENDULUM, KEY, 144)
    np.testing.assert_allclose(metrics["approx_kl"], 0, atol=1e-7)


def test_a_window_core_that_looks_ahead_or_across_episodes_is_caught():
    class Sums(nn.Module):
        def initialize_carry(self, key, input_shape):
            return jnp.zeros(input_shape)

        def __call__(self, memory, x, first):
            sums = jnp.where(first[0], 0, memory) + x.cumsum(0)
            return sums[-1], sums

    with pytest.raises(AssertionError, match="differ in memory"):
        contract(PPO(**SMALL, core=Sums())).test_learning_replays_the_memory_of_acting()


def test_a_cell_returns_to_its_own_initial_carry():
    core = OwnCore(nn.GRUCell(2, carry_init=nn.initializers.ones))
    inputs = jnp.ones((1, 2, 3)), jnp.array([[True, False]])
    (after, _), _ = core.init_with_output(KEY, jnp.array([[7.0, 7.0], [1.0, 1.0]]), *inputs)
    np.testing.assert_allclose(after[0], after[1])


def test_an_auxiliary_loss_trains_its_head_and_the_actors_torso_alone():
    agent = manual["PredictsReturns"](**SMALL, optimizer="sgd", max_grad_norm=None)
    agent = agent.replace(epochs=1, minibatches=1)
    plain = PPO(**vars(agent))
    start = jaxrl.init(agent, PENDULUM, KEY).agent.shared["model"].params
    mine, theirs = (
        jaxrl.train(x, PENDULUM, KEY, 48)[0].agent.shared["model"].params for x in (agent, plain)
    )

    def differ(a, b):
        return not jax.tree.all(jax.tree.map(lambda x, y: np.allclose(x, y, atol=1e-7), a, b))

    assert differ(mine["auxiliary"], start["auxiliary"])
    assert differ(mine["policy"]["torso"], theirs["policy"]["torso"])
    assert not differ(mine["value"], theirs["value"])


@pytest.mark.parametrize(
    "agent",
    [SAC(**REPLAY, critic_module=manual["Linen"]()), PQN(**SMALL, module=manual["Linen"]())],
)
def test_sac_and_pqn_move_a_modules_statistics(agent):
    env = PENDULUM if isinstance(agent, SAC) else jaxrl.make_env("CartPole-v1")
    params = jaxrl.train(agent, env, KEY, 96)[0].agent.shared["model"].params
    state = params.get("critic_2", params)["module_state"]
    mean, variance = jax.tree.leaves(state)
    assert np.abs(mean).max() > 0 and np.abs(variance - 1).max() > 0


def test_a_team_shares_a_users_core():
    env = jaxrl.make_env("PredatorPrey-easy", max_steps=4)
    agent = PPO(**SMALL, core=nn.LSTMCell(3), learning_rate=0.0)
    np.testing.assert_allclose(jaxrl.train(agent, env, KEY, 96)[1]["approx_kl"], 0, atol=1e-7)
    with pytest.raises(jaxrl.BadInput, match="as core="):
        jaxrl.init(ThroughMethods(**SMALL), env, KEY)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (A2C(core=nn.GRUCell), "as in core=nn.GRUCell"),
        (PQN(core=nn.GRUCell(2), memory="lstm"), "Set memory to none"),
        (PPO(policy_head=nn.Dense(2)), "module's class"),
        (PPO(core=nn.GRUCell(2), num_envs=6), "which memory keeps whole"),
    ],
)
def test_a_part_that_cannot_work_is_refused(agent, message):
    with pytest.raises(jaxrl.BadInput, match=message):
        jaxrl.init(agent, Clock(), KEY)
