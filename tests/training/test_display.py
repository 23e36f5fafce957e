"""The progress bar of `jaxrl.train`."""

import jax
import numpy as np
from rich import console

import jaxrl
from tests.probes import Clock

KEY = jax.random.key(0)
AGENT = jaxrl.agents.A2C(num_envs=2, rollout_length=4, hidden_sizes=())


def test_it_changes_no_result_and_without_it_nothing_calls_python(capsys):
    shown = jaxrl.train(AGENT, Clock(), KEY, 160, progress_bar=True)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 11 and lines[-1].startswith("Training 100%  return 3 ")
    jax.tree.map(np.testing.assert_array_equal, shown, jaxrl.train(AGENT, Clock(), KEY, 160))
    assert capsys.readouterr().out == ""
    assert not jax.make_jaxpr(lambda key: jaxrl.train(AGENT, Clock(), key, 160))(KEY).effects


def test_a_notebook_gets_one_line_with_the_mean_of_vmapped_runs(capsys, monkeypatch):
    monkeypatch.setattr(console, "_is_jupyter", lambda: True)

    def train(reward):
        return jaxrl.train(AGENT, Clock(reward=reward), KEY, 32, progress_bar=True)

    jax.block_until_ready(jax.jit(jax.vmap(train))(np.float32([1, 3])))
    jax.effects_barrier()
    text = capsys.readouterr().out
    assert (text.count("\r"), text.count("\n")) == (4, 1)
    assert text.split("\r")[-1].startswith(f"Training {'█' * 20} 100%  return 6 ")
