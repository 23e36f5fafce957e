"""Trains rejax until it is stopped, and logs evaluations as `jaxrl train` does: see to_score.py."""

import argparse
import json
from pathlib import Path

import jax
import optax
import rejax
from rejax.evaluate import evaluate

# rejax's name for each of our settings. It has no shared network, so it trains two.
_NAMES = {
    **{name: name for name in ("num_envs", "learning_rate", "gamma", "gae_lambda")},
    **{name: name for name in ("max_grad_norm", "normalize_observations", "normalize_rewards")},
    "rollout_length": "num_steps",
    "epochs": "num_epochs",
    "minibatches": "num_minibatches",
    "entropy_weight": "ent_coef",
    "clip": "clip_eps",
}


def make(env: str, settings: dict, stride: int) -> rejax.PPO:
    config = {theirs: settings[ours] for ours, theirs in _NAMES.items() if ours in settings}
    if settings.get("anneal_learning_rate"):
        updates = settings["steps"] / (settings["num_envs"] * settings["rollout_length"])
        steps = round(updates * settings["epochs"] * settings["minibatches"])
        config["learning_rate"] = optax.linear_schedule(settings["learning_rate"], 0, steps)
    network = {
        "activation": settings.get("activation", "swish"),
        "hidden_layer_sizes": settings.get("hidden_sizes", (64, 64)),
    }
    once = {"total_timesteps": stride, "eval_freq": stride, "skip_initial_evaluation": True}
    algorithm = rejax.PPO.create(env=env, agent_kwargs=network, **config, **once)
    return algorithm.replace(eval_callback=lambda *_: 0.0)


def _strongly_typed(path: tuple, x: jax.Array) -> jax.Array:
    """The running moments start as whole numbers, and turn into floats."""
    is_moment = "rms_state" in jax.tree_util.keystr(path)
    return jax.numpy.asarray(x, "float32" if is_moment else x.dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = {"env": str, "eval-every": int, "eval-episodes": int, "seed": int, "out": Path}
    for name, kind in (kinds | {"settings": json.loads}).items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    options = parser.parse_args()
    algorithm = make(options.env, options.settings, options.eval_every)
    env, params = algorithm.env, algorithm.env_params

    @jax.jit
    def stride(state: object) -> tuple[object, jax.Array]:
        state, _ = algorithm.train(train_state=state)
        episodes, limit = options.eval_episodes, params.max_steps_in_episode
        _, returns = evaluate(algorithm.make_act(state), state.rng, env, params, episodes, limit)
        return state, returns.mean()

    # Weakly typed arrays in the first state would make the second stride compile again.
    state = jax.jit(algorithm.init_state)(jax.random.PRNGKey(options.seed))
    state = jax.tree.map_with_path(_strongly_typed, state)
    with open(options.out / "metrics.csv", "w") as file:
        print("env_steps,eval_return", file=file)
        while True:
            state, score = stride(state)
            print(state.global_step, score, sep=",", file=file, flush=True)
            if state.global_step >= options.settings.get("steps", float("inf")):
                return


if __name__ == "__main__":
    main()
