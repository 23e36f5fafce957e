"""ONNX files, played by onnxruntime beside the agent."""

import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import BadInput, Policy, runs
from jaxrl.agents import A2C, IMPALA, PPO, PQN, SAC, Curious, Feudal
from jaxrl.cli import main
from jaxrl.learning.raw import named
from jaxrl.runs.deploy.to_onnx import Graph
from jaxrl.spaces import MultiDiscrete
from tests import tiny
from tests.probes import Clock, Quiz
from tests.runs.test_policy import Shop

onnx, onnxruntime = (pytest.importorskip(name) for name in ("onnx", "onnxruntime"))
KEY = jax.random.key(0)
SMALL = {"num_envs": 4, "rollout_length": 4, "hidden_sizes": (4,)}
SHORT = {"max_steps_in_episode": 6}
CASES = {
    "gru, stacked and repeated": (
        PPO(**SMALL, memory="gru", memory_size=3, precision="bfloat16"),
        "Pendulum-v1",
        SHORT | {"frame_stack": 2, "action_repeat": 2},
    ),
    "lstm, images and a mask": (
        A2C(**SMALL, memory="lstm", memory_size=3, torso="conv"),
        Quiz(masked=True),
        {},
    ),
    "mingru": (
        PQN(**SMALL, memory="mingru", memory_size=3, minibatches=1, torso="single"),
        "Breakout-MinAtar",
        SHORT,
    ),
    "stacked, with no memory": (A2C(**SMALL), "Pendulum-v1", SHORT | {"frame_stack": 2}),
    "repeated, with no memory": (A2C(**SMALL), "CartPole-v1", SHORT | {"action_repeat": 2}),
    "several choices": (IMPALA(**SMALL), Quiz(MultiDiscrete((2, 3)), True), {}),
    "privileged": (
        SAC(hidden_sizes=(4,), replay_size=64),
        "Pendulum-v1",
        SHORT | {"randomize": {"m": (0.5, 2)}, "observe_randomized": True},
    ),
    "nested actions": (Curious(PPO(**SMALL)), Shop, {}),
    "team": (PPO(**SMALL, memory="gru", memory_size=3), "PredatorPrey-easy", {}),
}


def shaken(agent, env):
    """A state whose weights and statistics all matter."""
    state, rng = jaxrl.init(agent, env, KEY), np.random.default_rng(0)

    def moved(x):
        noise = rng.uniform(0.1, 0.6, x.shape) - 0.35 * (x.ndim > 1)  # statistics stay positive
        return x + noise.astype(x.dtype) if x.dtype.kind == "f" else x

    return state.replace(agent=state.agent.replace(shared=jax.tree.map(moved, state.agent.shared)))


@pytest.mark.parametrize("case", CASES)
def test_the_file_acts_as_the_policy_does(case, tmp_path):
    agent, source, options = CASES[case]
    state = shaken(agent, env := jaxrl.make_env(source, **options))
    onnx.checker.check_model(runs.export(agent, state, tmp_path / "p.onnx", env=env))
    session = onnxruntime.InferenceSession(tmp_path / "p.onnx")
    policy = Policy(agent.replace(precision="float32"), state, env)
    rows, rng = policy.rollout(4, greedy=False, seed=1, max_length=4), np.random.default_rng(0)
    inputs, outputs = (
        {x.name: x for x in y} for y in (session.get_inputs(), session.get_outputs())
    )
    memory = np.zeros((11, inputs["memory"].shape[1]), np.float32)
    for time in range(5):
        row = jax.tree.map(lambda x, at=rng.choice(len(rows["first"]), 11): x[at], rows)  # noqa: B008
        obs = row["obs"][:, -3:] if "frame_stack" in options else row["obs"]
        first, mask = (time == 0) | (rng.random(11) < 0.2), row.get("action_mask")
        given = named("obs", obs) | {"memory": memory, "first": first, "action_mask": mask}
        *actions, memory = session.run(None, {name: given[name] for name in inputs})
        expected = named("action", policy.predict(obs, first, action_mask=mask))
        assert list(outputs) == [*expected, "next_memory"]
        for found, wanted in zip(actions, expected.values(), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert "obs.privileged" not in inputs
    assert jax.numpy.cumsum(np.ones(2), 0).tolist() == [1, 2]  # the converter replaces it


def test_the_metadata_has_code_that_runs_without_jax(finished, tmp_path):
    path = tmp_path / "it's.onnx"
    assert main(["export", str(finished), "--env", tiny.ENV, "--out", str(path)]) == 0
    usage = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map["usage"]
    code = [line[2:] for line in usage.partition("installed:\n")[2].splitlines()]
    lines = ["import sys", "sys.modules['jax'] = None", *code, "print(outputs['action'].shape)"]
    assert subprocess.check_output([sys.executable, "-c", "\n".join(lines)], text=True) == "(1,)\n"


def test_a_file_that_differs_is_not_written(tmp_path, monkeypatch):
    def with_other_weights(graph, usage):
        model = converted(graph, usage)
        for tensor in model.graph.initializer:
            if tuple(tensor.dims) == (4, 1):
                values = 1.01 * onnx.numpy_helper.to_array(tensor)
                tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        return model

    converted, env = Graph.converted, jaxrl.make_env("Pendulum-v1", max_torque=100.0, **SHORT)
    monkeypatch.setattr(Graph, "converted", with_other_weights)
    agent = PPO(**SMALL, squash=True)
    with pytest.raises(BadInput, match="action differs from the agent's"):
        runs.export(agent, shaken(agent, env), tmp_path / "p.onnx", env=env)
    assert not list(tmp_path.iterdir())


class Odd(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(jax.pure_callback(np.sin, jax.typeof(x), x, vmap_method="expand_dims"))


@pytest.mark.parametrize(
    ("agent", "env", "message"),
    [
        (Feudal(), Clock(), "Feudal has no ONNX export"),
        (PPO(**SMALL), None, "Pass the environment"),
        (PPO(**SMALL, module=Odd()), Clock(), "cannot convert this network"),
    ],
)
def test_the_rest_is_refused(agent, env, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        runs.export(agent, jaxrl.init(agent, Clock(), KEY), tmp_path / "p.onnx", env=env)
    assert not list(tmp_path.iterdir())
