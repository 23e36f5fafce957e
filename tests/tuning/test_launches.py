"""Counting launches from XLA's dumps, and the estimate of memory beside the compiler's figure."""

import jax
import pytest

import jaxrl
from jaxrl.runs.config.layers import resolve
from jaxrl.runs.config.plan import list_runs
from jaxrl.runs.execute.benchmark import Stopwatch
from jaxrl.tuning.launches import read_counts
from jaxrl.tuning.memory import program_bytes

LISTING = """
001: kCopy         [source | sink] kCopy
002: kWhile        [source | sink]
condition:
    003: kCustomKernel [source | sink] compare
  body:
    000: kCommandBuffer [source | sink]
        004: kCustomKernel [source | sink] product
        005: kWhile [source | sink]
condition:
            006: kCustomKernel [source | sink] compare
          body:
            007: kCustomKernel [source | sink] sine
    008: kAsyncStart    [source | sink]
        009: kCopy [source | sink] kCopy
    010: kAsyncDone     [source | sink]
011: kWhile        [source | sink]
condition:
    012: kCustomKernel [source | sink] compare
  body:
    013: kCustomKernel [source | sink] add
"""
NAMES = "".join(f'profile_annotation: "while.{n}"\n thunk_id: {n}\n' for n in (2, 5, 11))
HLO = """
%while.2 = (s32[]) while(%a), backend_config={"known_trip_count":{"n":"10"}}
%while.5 = (s32[]) while(%b), backend_config={"known_trip_count":{"n":"3"}}
%while.11 = (s32[]) while(%c)
"""


def test_loops_multiply_and_a_graph_is_one_launch():
    assert read_counts(LISTING, NAMES, HLO) == (1 + 10 * (1 + 3 + 1) + 1, 1 + 10 * 2 + 1)


@pytest.mark.parametrize(
    ("agent", "env", "flags"),
    [
        ("ppo", "CartPole-v1", {"num_envs": 512}),
        ("ppo", "Breakout-MinAtar", {}),
        ("a2c", "CartPole-v1", {"num_envs": 256, "memory": "lstm"}),
        ("ppo", "envpool:Pong-v5", {}),
    ],
)
def test_the_guess_at_memory_is_no_less_than_the_compilers_figure(agent, env, flags):
    if env.startswith("envpool"):
        pytest.importorskip("envpool")
    program = Stopwatch(list_runs(resolve(agent, env, flags=flags)), 1).program
    assert program.footprint() >= program_bytes(program.compiled)
    program.close()


def test_a_host_environment_is_refused_before_its_pool_starts(monkeypatch):
    env = jaxrl.make_env("gymnasium:CartPole-v1")
    monkeypatch.setattr(type(env), "open", lambda *_: pytest.fail("a pool started"))
    agent = jaxrl.agents.PPO(num_envs=2**13, hidden_sizes=(2**22, 1))
    with pytest.raises(jaxrl.BadInput, match="GiB of memory"):
        jaxrl.init(agent, env, jax.random.key(0))


def test_an_agent_may_read_stats_that_only_a_running_pool_has():
    pytest.importorskip("envpool")

    class Reader(jaxrl.agents.A2C):
        minibatches = None

        def learn(self, state, trajectory, *_):
            return state, {"raw": trajectory.after.stats["reward"].sum()}

    agent, env = Reader(num_envs=1, hidden_sizes=(), torso="mlp"), jaxrl.make_env("envpool:Pong-v5")
    assert jaxrl.init(agent, env, jax.random.key(0)).updates == 0
    assert jaxrl.training.trainer.count_of(agent, "minibatches") == 1
