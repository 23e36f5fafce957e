"""PPO with a penalty for its clip, and Muon for Adam, against PPO: 3 tasks, 10 seeds each."""

import jax.numpy as jnp
import optax

from jaxrl import losses, runs
from jaxrl.agents.ppo import PPO, Batch
from jaxrl.distributions import Distribution


class Penalised(PPO):
    def policy_loss(self, policy: Distribution, batch: Batch) -> tuple:
        """The gradient vanishes where PPO's clip would begin."""
        ratio = jnp.exp(policy.log_prob(batch.samples) - batch.log_probs)
        penalty = jnp.abs(batch.advantages) * (ratio - 1) ** 2 / (2 * self.clip)
        loss = losses.masked_mean(penalty - ratio * batch.advantages, batch.valid)
        return loss, {"penalty": losses.masked_mean(penalty, batch.valid)}

    def update_rule(self, learning_rate: float) -> optax.GradientTransformation:
        return optax.contrib.muon(learning_rate)


if __name__ == "__main__":
    for task in ("CartPole-v1", "Acrobot-v1", "Pendulum-v1"):
        runs.run("ppo", task, f"runs/change/ppo/{task}", seeds=10, steps=100_000)
        runs.run(Penalised, task, f"runs/change/penalised/{task}", seeds=10, steps=100_000)
    methods = {"Penalised": "runs/change/penalised", "PPO": "runs/change/ppo"}
    runs.compare(methods, "docs/images/change-ppo.png", baseline="PPO")
