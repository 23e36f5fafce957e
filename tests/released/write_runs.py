"""Writes the archives in runs/. They stand for what users hold, so never write one again.

With that release on PYTHONPATH, and from outside any checkout: python write_runs.py [NAME...]

An archive holds the run folder as run/, and what the release made of it: expected.json has digests
of each run's weights, and policy.npz the last run's greedy actions on some observations.
"""

import contextlib
import hashlib
import json
import signal
import sys
import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxrl

ARCHIVES = Path(__file__).resolve().parent / "runs"
COMMON = {
    "steps": 96,
    "num_envs": 4,
    "rollout_length": 6,
    "log_every": 24,
    "checkpoint_every": 48,
    "eval_episodes": 2,
    "devices": 1,
    "tensorboard": False,
}
# A name starts with its agent.
RUNS = {
    "a2c-sweep": {
        "env": "Pendulum-v1",
        "env_options": {"max_steps_in_episode": 5},
        "hidden_sizes": [4],
        "normalize_observations": True,
        "normalize_rewards": True,
        "seeds": 2,
        "sweep": {"learning_rate": [1e-3, 1e-2]},
    },
    "ppo-curiosity-two-devices": {
        "env": "CartPole-v1",
        "env_options": {"max_steps_in_episode": 10},
        "hidden_sizes": [4],
        "epochs": 1,
        "minibatches": 2,
        "curiosity": True,
        "curiosity_encoder_sizes": [4],
        "curiosity_hidden_size": 4,
        "curiosity_epochs": 1,
        "curiosity_minibatches": 1,
        "devices": 2,
    },
    "feudal-stopped": {
        "env": "TMaze",
        "env_options": {"stem": 2, "max_steps": 8},
        "hidden_sizes": [8],
        "horizon": 2,
        "dilation": 2,
        "goal_size": 4,
        "memory_size": 4,
        "embedding_size": 2,
    },
    "ic3net": {
        "env": "TrafficJunction-easy",
        "env_options": {"cars": 3, "max_steps": 5},
        "hidden_size": 4,
    },
    "librarian": {
        "env": "ModuleLibrary-frozen",
        "env_options": {"max_length": 5, "validation_size": 8},
        "embedding_size": 4,
        "memory_size": 4,
    },
    "i2a": {
        "env": "MiniPacman-regular",
        "env_options": {"rows": 7, "columns": 7, "max_steps": 5},
        "baseline_steps": 24,
        "model_steps": 24,
        "learning_rate": 1e-6,  # or the head's bias alone decides the action
        "hidden_sizes": [16],
        "trunk_channels": 4,
        "depth": 1,
        "encoder_size": 4,
        "model_channels": 4,
        "model_blocks": 1,
        "model_wide_kernel": 3,
        "model_head_size": 4,
    },
    "unreal": {
        "env": "WordRoom",
        "env_options": {"size": 16},
        "time_limit": 5,
        "seed": 1,
        "replay_size": 8,
        "word_size": 4,
        "language_size": 4,
        "learning_rate": 1e-6,
        "mixing_size": 8,
        "core_sizes": [8],
        "head_size": 16,
    },
    # All above have format 1, and all below format 2.
    "ppo-format-2": {
        "env": "Pendulum-v1",
        "env_options": {"max_steps_in_episode": 5},
        "hidden_sizes": [4],
        "memory": "gru",
        "memory_size": 2,
        "epochs": 1,
        "minibatches": 2,
        "normalize_observations": True,
        "normalize_rewards": True,
        "seeds": 2,
    },
    "ppo-standardized-targets": {
        "env": "Pendulum-v1",
        "env_options": {"max_steps_in_episode": 5},
        "hidden_sizes": [4],
        "epochs": 1,
        "minibatches": 2,
        "standardize_targets": True,
        "normalize_rewards": False,
    },
    "ppo-team": {
        "env": "PredatorPrey-easy",
        "env_options": {"max_steps": 4},
        "hidden_sizes": [8],
        "memory": "lstm",
        "memory_size": 4,
        "critic": "central",
        "epochs": 1,
        "minibatches": 2,
        "normalize_observations": True,
    },
    "impala-overlap": {
        "env": "Pendulum-v1",
        "env_options": {"max_steps_in_episode": 5},
        "hidden_sizes": [4],
        "overlap": True,
    },
    "pqn": {
        "env": "CartPole-v1",
        "env_options": {"max_steps_in_episode": 10},
        "hidden_sizes": [8],
        "epochs": 1,
        "minibatches": 2,
    },
    "sac": {
        "env": "Pendulum-v1",
        "env_options": {"max_steps_in_episode": 5},
        "hidden_sizes": [8],
        "batch_size": 8,
        "gradient_steps": 2,
        "replay_size": 128,
        "random_steps": 24,
    },
}


def digests(state):
    """One for each array of weights, statistics or moments, whatever its name and place.

    The releases kept each moment of an optimiser as one vector, so those are digested too.
    """
    nodes = jax.tree.leaves(state.agent.shared, is_leaf=lambda node: hasattr(node, "nu"))
    moments = [x for node in nodes if hasattr(node, "nu") for x in node]
    return _digests((state.agent.shared, [ravel_pytree(x)[0] for x in moments]))


def experience(state):
    """The same for the replay, the memory, and the weights of one update ago."""
    return _digests((state.agent.per_env, state.actors.memory, state.acting))


def _digests(tree):
    arrays = [np.asarray(x) for x in jax.tree.leaves(tree)]
    floats = [x for x in arrays if np.issubdtype(x.dtype, np.floating)]
    return sorted(hashlib.sha256(x.tobytes()).hexdigest()[:16] for x in floats)


def actions(policy, inputs, seed=0):
    """An exported policy's actions on inputs [T, B], with its memory carried along."""
    steps, batch = inputs["first"].shape
    memory, taken = np.zeros((batch, policy.out_avals[1].shape[1]), np.float32), []
    for t in range(steps):
        row = {name: x[t] for name, x in inputs.items()}
        parts = {n.removeprefix("obs."): row.pop(n) for n in inputs if n.startswith("obs.")}
        obs, first = parts or row.pop("obs"), row.pop("first")
        action, memory = policy.call(obs, memory, first, np.uint32(seed + t), **row)
        taken.append(action)
    return np.stack(taken)


def observe(policy, steps=6, batch=16):
    """Random inputs: they spread a barely trained policy's actions more than an episode's do."""
    random = np.random.default_rng(0)

    def draw(like):
        shape = (steps, batch, *like.shape[1:])
        if like.dtype == bool:
            return random.random(shape) < 0.8
        if like.dtype == np.float32:
            return random.integers(-2, 3, shape).astype(like.dtype)
        return random.integers(0, 256 if like.dtype == np.uint8 else 3, shape, like.dtype)

    (obs, *_), keywords = jax.tree.unflatten(policy.in_tree, policy.in_avals)
    parts = {f"obs.{name}": x for name, x in obs.items()} if isinstance(obs, dict) else {"obs": obs}
    inputs = {name: draw(like) for name, like in (parts | keywords).items()}
    if "action_mask" in inputs:
        inputs["action_mask"][..., 0] |= ~inputs["action_mask"].any(-1)
    return inputs | {"first": np.arange(steps)[:, None].repeat(batch, 1) % 4 == 0}


def stop_halfway(row):
    if row["update"] == 2:
        signal.raise_signal(signal.SIGINT)


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return member


def write(name):
    settings, stops = COMMON | RUNS[name], name.endswith("-stopped")
    agent, env, callback = name.split("-")[0], settings.pop("env"), stop_halfway if stops else None
    runs = jaxrl.runs.run(agent, env, "run", callback=callback, quiet=True, **settings)["runs"]
    assert {run["status"] for run in runs} == {"interrupted" if stops else "finished"}

    loaded = [jaxrl.load("run", run=number) for number in range(len(runs))]
    best = [jaxrl.load("run", run=number, best=True) for number in range(len(runs))]
    expected = {"latest": loaded, "best": best}
    expected = {which: [digests(state) for _, state in each] for which, each in expected.items()}
    expected["experience"] = [experience(state) for _, state in loaded]
    Path("expected.json").write_text(json.dumps(expected))

    policy = jaxrl.runs.export(*loaded[-1], "policy.jax", greedy=True)
    inputs = observe(policy)
    taken = actions(policy, inputs)
    assert len(np.unique(taken)) > 1, "a constant policy would pin nothing"
    assert (taken == actions(policy, inputs, seed=100)).all(), "random streams may change"
    np.savez("policy.npz", action=taken, **inputs)

    for path in Path("run").rglob("commit_success.txt"):  # orbax notes the absolute path here
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    ARCHIVES.mkdir(exist_ok=True)
    with tarfile.open(ARCHIVES / f"{name}.tar.xz", "x:xz") as archive:
        for path in ("run", "expected.json", "policy.npz"):
            archive.add(path, filter=anonymous)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    for name in sys.argv[1:] or RUNS:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            write(name)
        print(f"Wrote {name} with {jaxrl.__file__}")
