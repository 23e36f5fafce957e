"""Stable-Baselines3 as a contestant, on Gymnasium's version of each task."""

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from worker import LEARNING_RATE, Trial, Workload, serve

_SHORTER = 32  # its trials are this many times shorter, as it is so much slower


def make(workload: Workload, seed: int) -> PPO:
    return PPO(
        "MlpPolicy",
        make_vec_env(workload.env, workload.num_envs, seed),
        learning_rate=LEARNING_RATE,
        n_steps=workload.rollout_length,
        batch_size=workload.num_envs * workload.rollout_length // workload.minibatches,
        n_epochs=4,
        ent_coef=0.01,
        seed=seed,
        device="cpu",
    )


def mean_return(model: PPO, workload: Workload) -> float:
    return evaluate_policy(model, make_vec_env(workload.env, 32, 0), 32, deterministic=False)[0]


def prepare(workload: Workload) -> Trial:
    model = make(workload, 0)

    def trial() -> tuple[float, object]:
        before = model.num_timesteps
        model.learn(workload.steps // _SHORTER, reset_num_timesteps=False)
        return model.num_timesteps - before, lambda: mean_return(model, workload)

    return trial


if __name__ == "__main__":
    serve(prepare)
