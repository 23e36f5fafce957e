"""How Craftax-Classic is scored, whether Craftax or envpool runs it."""

import jax
import jax.numpy as jnp
from jax import Array


def crafter_score(figures: dict[str, Array]) -> Array:
    """The score of Hafner (2022): exp(mean(log(1 + rate))) - 1, with the rates in percent.

    The rates are success rates, so the score is a property of all the episodes together. The result
    has one entry for each episode: the score plus that episode's first-order effect on it. The mean
    of the entries is the score, and their spread gives its standard error (the delta method).
    """
    percent = 100 * jnp.stack([x for name, x in figures.items() if name.startswith("achieved_")], 1)
    rates = percent.mean(0)
    score, slopes = jax.value_and_grad(lambda x: jnp.expm1(jnp.log1p(x).mean()))(rates)
    return score + ((percent - rates) * slopes).sum(1)
