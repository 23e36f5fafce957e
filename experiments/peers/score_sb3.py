"""Stable-Baselines3's PPO with no tuning, on Gymnasium's version of the tasks in docs/scores.md.

    pip install stable-baselines3 box2d pygame-ce "gymnasium[mujoco]"
    PYTHONPATH=experiments python experiments/peers/score_sb3.py [--seeds 1] [--envs CartPole-v1]

Only the seeds that experiments/results/scores_sb3.csv lacks are trained.
"""

import argparse

import gymnasium
import torch
from inventory import Inventory
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from tables import RESULTS, Row, read, replace_rows

TABLE, FIRST_SEED, EPISODES = RESULTS / "scores_sb3.csv", 100, 32
STEPS = {
    "inventory:Inventory": 300_000,
    **dict.fromkeys(["CartPole-v1", "Acrobot-v1", "Pendulum-v1"], 500_000),
    **dict.fromkeys(["MountainCar-v0", "MountainCarContinuous-v0"], 1_000_000),
    **dict.fromkeys(["envpool:LunarLander-v3", "envpool:BipedalWalker-v3"], 1_000_000),
    **dict.fromkeys(["envpool:HalfCheetah-v4", "envpool:Hopper-v4"], 1_000_000),
}


def score(env: str, seed: int) -> Row:
    def make() -> gymnasium.Env:
        return Inventory() if "Inventory" in env else gymnasium.make(env.removeprefix("envpool:"))

    # Its default batch of 2,048 steps and its default Adam, in the forms that run twice as fast.
    envs, adam = make_vec_env(make, 8, seed), {"optimizer_kwargs": {"eps": 1e-5, "fused": True}}
    model = PPO("MlpPolicy", envs, n_steps=256, policy_kwargs=adam, seed=seed, device="cpu")
    model.learn(STEPS[env])
    means = {
        name: evaluate_policy(model, make_vec_env(make, EPISODES, seed), EPISODES, greedy)[0]
        for name, greedy in (("return", False), ("greedy", True))
    }
    return {"env": env, "seed": seed} | {name: f"{mean:.1f}" for name, mean in means.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=list(STEPS), default=list(STEPS))
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    for seed in range(FIRST_SEED, FIRST_SEED + options.seeds):
        for env in options.envs:
            if not any((row["env"], row["seed"]) == (env, str(seed)) for row in read(TABLE)):
                replace_rows(TABLE, [score(env, seed)], ("env", "seed"))
