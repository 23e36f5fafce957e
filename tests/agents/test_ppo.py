import jaxrl
from jaxrl.agents import PPO
from jaxrl.testing import Contract


class TestContract(Contract):
    ignores_units = True
    agent = PPO(
        num_envs=4,
        rollout_length=6,
        minibatches=1,
        epochs=2,
        optimizer="sgd",
        learning_rate=0.05,
        hidden_sizes=(5,),
        memory="gru",
        memory_size=3,
        value_clip=0.01,
        target_kl=10.0,
        standardize_targets=True,
    )
    env = jaxrl.make_env("Pendulum-v1", max_steps_in_episode=4)
    tested_elsewhere = ("torso", "privileged", "critic")
