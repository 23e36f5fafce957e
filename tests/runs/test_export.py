"""An export applies or states what stood between the environment and the agent."""

import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import BadInput, make_env
from jaxrl.agents import PPO, NormalizeObservations
from jaxrl.cli import main
from jaxrl.envs.wrappers import ActionRepeat, EnvWrapper, FrameStack
from jaxrl.runs import export, load, run
from jaxrl.settings import static
from jaxrl.spaces import Box, Discrete
from jaxrl.types import Agent, AgentState, Env, Spec, TimeStep, TrainState

KEY, CLOCK = jax.random.key(0), "tests.probes:Clock"


class Walk(Env):
    """Seven steps, in which each observation depends on all actions so far."""

    @property
    def spec(self):
        obs = {"place": Box((2,), np.float32), "secret": Box((1,), np.float32), "time": Discrete(8)}
        return Spec(obs, Box((2,), np.float32))

    def reset(self, key, progress):
        obs = {"place": jnp.array([0.3, -1.0]), "secret": jnp.ones(1), "time": jnp.int32(0)}
        return obs, TimeStep.start(obs)

    def step(self, state, action, key, progress):
        obs = state | {"place": state["place"] + action, "time": state["time"] + 1}
        return obs, TimeStep.after(obs, 0.0, obs["time"] == 7)


class Mixer(Agent):
    """Its action depends on its memory and on the place of every number that it may see."""

    privileged: tuple[str, ...] = static((), "Hidden entries.")

    def initial_memory(self, spec):
        return jnp.zeros(1)

    def noise(self, spec, key):
        return ()

    def act(self, state, memory, timestep, noise, greedy):
        assert timestep.obs.keys() == state.spec.obs.keys()
        seen = jnp.hstack([x for k, x in sorted(timestep.obs.items()) if k not in self.privileged])
        memory = jnp.where(timestep.first, 0, memory) / 2 + seen @ jnp.cos(jnp.arange(seen.size))
        return jnp.hstack([jnp.sin(memory), jnp.cos(memory)]) / 10, memory, ()


class Constant(Mixer):
    def act(self, state, memory, timestep, noise, greedy):
        return jnp.full(state.spec.action.shape, 9, state.spec.action.dtype), memory, ()


class Own(EnvWrapper):
    pass


def exported(agent, env, path, /, **options):
    """The file as read back, and the text beside it on one line."""
    fields = dict.fromkeys(TrainState.__dataclass_fields__) | {"agent": AgentState(env.spec, None)}
    export(agent, TrainState(**fields), path / "policy", **{"env": env, **options})
    text = " ".join((path / "policy.txt").read_text().split())
    return jax.export.deserialize(bytearray((path / "policy").read_bytes())), text


def ends(env, act, memory):
    """Where each of two episodes ends, with the memory carried from one to the next."""
    places, step = [], jax.jit(env.step)
    for _ in range(2):
        state, row = env.reset(KEY, 1.0)
        while not row.last:
            action, memory = act(row, memory)
            state, row = step(state, action, KEY, 1.0)
        places.append(row.obs["place"][-2:])
    return np.array(places)


WRAPPED = make_env(Walk(), frame_stack=3, action_repeat=2, reward_scale=2.0)


@pytest.mark.parametrize(
    ("env", "privileged", "applies"),
    [
        (WRAPPED, ("secret",), False),
        (WRAPPED, ("secret",), True),
        (ActionRepeat(FrameStack(Walk(), 2), 3), (), True),
    ],
)
def test_the_file_plays_as_the_agent_does(env, privileged, applies, tmp_path):
    agent, state = Mixer(privileged), AgentState(env.spec, None)
    policy, text = exported(agent, env, tmp_path, **{} if applies else {"apply_wrappers": False})
    call = jax.jit(policy.call)

    def deployed(row, memory):
        obs = {name: x[None] for name, x in row.obs.items() if name not in privileged}
        action, memory = call(obs, memory, row.first[None], np.uint32(0))
        return action[0], memory

    act = jax.jit(lambda row, memory: agent.act(state, memory, row, (), True)[:2])
    blank = np.zeros((1, policy.out_avals[1].shape[1]), np.float32)
    found = ends(Walk() if applies else env, deployed, blank)
    np.testing.assert_allclose(found, ends(env, act, jnp.zeros(1)), atol=1e-4)
    assert ("join the last" in text) == ("take each action" in text) == (not applies)
    assert ("critic saw: secret" in text) == bool(privileged)


def test_the_text_states_each_wrapper_in_order(tmp_path):
    options = {"sticky_actions": 0.25, "action_repeat": 2, "random_starts": 5, "time_limit": 9}
    env = make_env(Walk(), **options, frame_stack=3)
    text = exported(Mixer(), env, tmp_path, apply_wrappers=False)[1]
    parts = ["probability 0.25", "2 times", "0 to 5 random", "after 9 decisions", "the last 3"]
    assert sorted(parts, key=text.index) == parts
    text = exported(Mixer(), env, tmp_path, env=None, apply_wrappers=False)[1]
    assert "wrappers are not known" in text
    with pytest.raises(BadInput, match="was trained on"):
        exported(Mixer(), env, tmp_path, env=Walk())


@pytest.mark.parametrize("wrapper", ["frame_stack", "action_repeat"])
def test_a_wrapper_is_not_dropped_for_want_of_the_environment(wrapper, tmp_path):
    with pytest.raises(BadInput, match="env="):
        exported(Mixer(), make_env(Walk(), **{wrapper: 2}, time_limit=9), tmp_path, env=None)


def test_a_users_wrapper_is_left_to_the_caller_unless_it_follows_one_that_is_applied(tmp_path):
    text = exported(Mixer(), FrameStack(Own(Walk()), 2), tmp_path)[1]
    assert text.index("Do what your wrapper Own does") < text.index("The file stacks 2 frames")
    with pytest.raises(BadInput, match=r"cannot apply Own.*--no-apply-wrappers"):
        exported(Mixer(), Own(WRAPPED), tmp_path)


def test_the_command_exports_a_run_with_its_wrappers(tmp_path, capsys):
    settings = {"num_envs": 1, "rollout_length": 2, "hidden_sizes": 2, "eval_episodes": 1}
    run("a2c", CLOCK, tmp_path, steps=2, frame_stack=3, action_repeat=2, quiet=True, **settings)
    command = ["export", str(tmp_path), "--env", CLOCK, "--out", str(tmp_path / "policy")]
    for flags, frames in (([], 1), (["--apply-wrappers"], 1), (["--no-apply-wrappers"], 3)):
        assert main([*command, *flags]) == 0
        text = capsys.readouterr().out
        exec(textwrap.dedent(text.partition("installed:\n")[2]), called := {})
        assert (called["obs"].shape, called["action"].shape) == ((1, frames), (1,))
        assert ("holds each action for 2 steps" in text) == (frames == 1)
    with pytest.raises(BadInput, match="env="):
        export(*load(tmp_path, env=CLOCK), tmp_path / "policy")


def test_an_actor_is_not_asked_for_the_physics_that_its_critic_saw(tmp_path):
    options = {"randomize": {"g": (8.0, 12.0)}, "observe_randomized": True, "frame_stack": 2}
    env = make_env("Pendulum-v1", **options)
    agent = NormalizeObservations(PPO(privileged=("privileged",), hidden_sizes=(4,)))
    state, row = jax.jit(agent.init, static_argnums=0)(env.spec, KEY), env.reset(KEY, 1.0)[1]
    whole = TrainState(**dict.fromkeys(TrainState.__dataclass_fields__) | {"agent": state})
    policy = export(agent, whole, tmp_path / "p", greedy=True, env=env)
    obs, memory = {"obs": row.obs["obs"][None, 3:]}, np.zeros((1, 6), "f")
    found = policy.call(obs, memory, np.ones(1, bool), np.uint32(0))[0]
    inputs = state, agent.initial_memory(env.spec), row, agent.noise(env.spec, KEY)
    np.testing.assert_allclose(found[0], jax.jit(lambda: agent.act(*inputs, True)[0])(), rtol=1e-4)


def test_a_host_environment_has_its_actions_clipped(tmp_path):
    env = make_env("gymnasium:Pendulum-v1")
    policy, _ = exported(Constant(), env, tmp_path)
    inputs = np.zeros((1, 3), "f"), np.zeros((1, 1), "f"), np.ones(1, bool), np.uint32(0)
    assert policy.call(*inputs)[0] == 2


def test_the_text_states_the_preprocessing_of_atari(tmp_path):
    pytest.importorskip("envpool")
    text = exported(Constant(), make_env("envpool:Pong-v5", frame_skip=3), tmp_path)[1]
    parts = [
        "'Pong-v5', episodic_life=True, frame_skip=3",
        "lasts 3 frames",
        "moveaxis(obs, 1, -1)",
    ]
    assert all(part in text for part in parts)
