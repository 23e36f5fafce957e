"""rejax as a contestant."""

import functools

import jax
import rejax
from rejax.evaluate import evaluate
from worker import LEARNING_RATE, Trial, Workload, serve

KEY = jax.random.PRNGKey(0)


def make(workload: Workload, steps: int) -> rejax.Algorithm:
    window = {"num_steps": workload.rollout_length, "num_minibatches": workload.minibatches}
    network = {"activation": workload.activation, "hidden_layer_sizes": (64, 64)}
    own = {
        "ppo": window | {"num_epochs": 4, "max_grad_norm": 0.5, "agent_kwargs": network},
        "pqn": window | {"num_epochs": 4, "max_grad_norm": 10.0},
        "sac": {
            "num_epochs": workload.minibatches,
            "buffer_size": workload.replay,
            "fill_buffer": 0,
        },
    }
    algorithm = rejax.get_algo(workload.agent).create(
        env=workload.env,
        num_envs=workload.num_envs,
        learning_rate=LEARNING_RATE,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
        **own[workload.agent],
    )
    return algorithm.replace(eval_callback=lambda *_: 0.0)


def mean_return(algorithm: rejax.Algorithm, state: object) -> jax.Array:
    env, params = algorithm.env, algorithm.env_params
    limit = params.max_steps_in_episode
    return evaluate(algorithm.make_act(state), KEY, env, params, 32, limit)[1].mean()


def prepare(workload: Workload) -> Trial:
    algorithm, many = make(workload, workload.steps), workload.seeds > 1
    keys = jax.random.split(KEY, workload.seeds) if many else KEY
    program = jax.jit(jax.vmap(algorithm.train) if many else algorithm.train).lower(keys).compile()

    def trial() -> tuple[float, object]:
        state, _ = jax.block_until_ready(program(keys))
        returns = functools.partial(mean_return, algorithm)
        scorer = jax.vmap(returns) if many else returns
        return workload.steps * workload.seeds, lambda: float(scorer(state).mean())

    return trial


def count(workload: Workload) -> dict:
    from jaxrl.tuning.launches import absent_device, count_launches  # which needs only JAX

    algorithm = make(workload, workload.steps)
    init, update, keys = algorithm.init_state, algorithm.train_iteration, KEY
    if workload.seeds > 1:
        init, update, keys = jax.vmap(init), jax.vmap(update), jax.random.split(KEY, workload.seeds)
    state = jax.eval_shape(init, keys)
    return vars(count_launches(jax.jit(update), (state,), absent_device("h100"), {}))


if __name__ == "__main__":
    serve(prepare, count)
