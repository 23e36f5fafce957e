import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import BadInput, Policy, runs
from jaxrl.agents import PPO, DAgger, NormalizeObservations
from jaxrl.agents.imitation.teachers import MEMORY, labeller
from jaxrl.cli import main
from jaxrl.distributions import Gaussian
from jaxrl.testing import Contract
from jaxrl.training.loop import collect
from tests import tiny
from tests.probes import Clock, Lottery, Quiz
from tests.runs.test_policy import Shop

KEY = jax.random.key(0)
SMALL = {"num_envs": 4, "rollout_length": 6, "hidden_sizes": (8,), "epochs": 1, "minibatches": 2}
QUICK = SMALL | {"learning_rate": 0.05}


def lean(obs):
    return jnp.int32(obs[2] > 0)


def above_a_half(obs):
    return 1 if obs[0] > 0.5 else 0


class TestContract(Contract):
    agent = DAgger(
        **SMALL, teacher=lean, kept_windows=2, optimizer="sgd", memory="gru", memory_size=3
    )
    env = jaxrl.make_env("CartPole-v1", x_threshold=0.05, max_steps_in_episode=4)
    tested_elsewhere = ("deviation", "squash", "torso", "privileged", "scale_rewards")
    # Its tasks have no teacher, and the order of the environments decides what is revisited.
    test_it_learns_the_best_action = test_learning_keeps_each_environments_rows_together = None


def test_it_learns_a_python_function_in_the_environments_own_terms():
    def teacher(obs):
        return {"price": 7 if obs["day"] == 1 else 5, "order": 2.5 + (obs["day"] == 2)}

    agent, env = DAgger(**QUICK, teacher=teacher), jaxrl.make_env(Shop)
    actions = Policy(agent, jaxrl.train(agent, env, KEY, 2400)[0], env).rollout()["action"]
    assert actions["price"].tolist() == [7, 5]
    np.testing.assert_allclose(actions["order"][:, 0], [2.5, 3.5], atol=0.1)


@pytest.mark.parametrize("options", [{"stretch": True}, {"squash": True}, {}])
def test_an_action_leads_back_to_its_sample(options):
    policy = Gaussian(jnp.zeros(3), 0.0, np.float32([2, -1, 0]), np.float32([6, 9, 1]), **options)
    action = jnp.array([3.0, 8.0, 0.25])
    np.testing.assert_allclose(policy.action(policy.sample_of(action)), action, rtol=1e-5)


def test_a_trained_teacher_keeps_its_memory_and_sees_what_the_student_does_not():
    options = {"randomize": {"m": (0.5, 2)}, "observe_randomized": True, "max_steps_in_episode": 8}
    sighted = jaxrl.make_env("Pendulum-v1", actor_sees_privileged=True, **options)
    ppo = PPO(**SMALL, memory="gru", memory_size=3)
    teacher = Policy(ppo, jaxrl.train(ppo, sighted, KEY, 24)[0])
    env, agent = (
        jaxrl.make_env("Pendulum-v1", frame_stack=2, **options),
        DAgger(**SMALL, teacher=teacher),
    )
    kept = jaxrl.train(agent, env, KEY, 48)[0].agent.per_env["kept"]
    steps, labels = jax.tree.map(lambda x: np.concatenate(x[0, :2]), (kept.steps, kept.actions))
    newest = {"obs": steps.obs["obs"][:, -3:], "privileged": steps.obs["privileged"][:, -1:]}
    expected = [
        teacher.predict({k: x[t] for k, x in newest.items()}, steps.first[t]) for t in range(12)
    ]
    np.testing.assert_allclose(labels, expected, atol=1e-6)
    with pytest.raises(BadInput, match="The teacher takes"):
        jaxrl.init(agent, jaxrl.make_env("Pendulum-v1"), KEY)


def test_earlier_windows_are_learned_from_again():
    def learned(revisits):
        agent = DAgger(**SMALL, teacher=lambda obs: jnp.int32(0), revisits=revisits)
        state = jaxrl.train(agent, Lottery(), KEY, 48)[0]
        kept = state.agent.per_env["kept"]
        other = state.agent.per_env | {"kept": kept._replace(actions=1 - kept.actions)}
        losses = (
            jaxrl.iterate(agent, Lottery(), x, 0.5)[1]["loss"]
            for x in (state, state.with_per_env(other))
        )
        return len(set(map(float, losses))) > 1

    assert learned(2) and not learned(0)


def test_a_teacher_gets_the_mask_and_no_final_observation():
    def teacher(obs, mask):
        calls.append(mask.tolist())
        return int(obs["id"])

    calls, env = [], Quiz(masked=True)
    agent, label = DAgger(**SMALL, teacher=teacher), labeller(teacher, env.spec)
    steps = collect(agent, env, jaxrl.init(agent, env, KEY), 0.0)[1].before
    calls.clear()
    actions = jax.block_until_ready(label(steps, jnp.zeros((4, MEMORY)))[0])
    assert calls == [[True, True, False]] * 12
    np.testing.assert_array_equal(actions[::2], steps.obs["id"][::2])


@pytest.mark.parametrize(
    ("teacher", "error", "message"),
    [
        (None, BadInput, "needs a teacher"),
        (lambda obs: 2, BadInput, "gave 2.0, which is not in"),
        (lambda obs: [0, 1], BadInput, r"shape \(2,\)"),
        (lambda obs: {}["own"], KeyError, "own"),
        (lambda obs: jnp.int32(1 if obs[0] else 0), BadInput, "cannot be compiled"),
        (lambda obs: jnp.int32(2), jaxrl.training.Diverged, "loss"),
    ],
)
def test_a_bad_teacher_is_named(teacher, error, message):
    with pytest.raises(error, match=message):
        jaxrl.train(DAgger(**SMALL, teacher=teacher), Clock(), KEY, 24)


def test_a_wrapper_may_not_scale_what_the_teacher_sees():
    agent = NormalizeObservations(DAgger(**SMALL, teacher=lean, scale_observations=False))
    with pytest.raises(BadInput, match="Turn scale_observations on"):
        jaxrl.init(agent, TestContract.env, KEY)


def test_a_run_needs_a_teacher_that_is_code_named_again_but_only_to_train(tmp_path, capsys):
    folder, teacher = tmp_path / "run", f"{__name__}:above_a_half"
    runs.run("dagger", tiny.ENV, folder, teacher=teacher, steps=1200, quiet=True, **QUICK)
    assert Policy.load(folder, env=tiny.ENV).predict([[0.1], [0.9]]).tolist() == [0, 1]
    again = ["resume", str(folder), "--env", tiny.ENV, "--steps", "1300"]
    assert main(again) == 2
    assert "give it again with --teacher" in capsys.readouterr().err
    with pytest.raises(BadInput, match="is code"):
        runs.run(None, tiny.ENV, tmp_path / "copy", config=folder / "config.toml")
    assert main([*again, "--teacher", teacher]) == 0

    runs.run("dagger", tiny.ENV, tmp_path / "next", teacher=folder, steps=1200, quiet=True, **QUICK)
    assert Policy.load(tmp_path / "next", env=tiny.ENV).predict([[0.1], [0.9]]).tolist() == [0, 1]
    with pytest.raises(BadInput, match="trained with action_repeat none"):
        runs.run("dagger", tiny.ENV, tmp_path / "no", teacher=folder, action_repeat=2)
    with pytest.raises(BadInput, match="teacher is for the agent dagger"):
        runs.run("ppo", tiny.ENV, tmp_path / "no", teacher=folder)
