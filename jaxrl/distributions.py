"""Action distributions. Each takes any leading axes and gives one log-probability per action.

A *sample* is what `log_prob` takes, and an *action* is what the environment receives. They differ
only for Gaussians, whose samples are clipped or squashed into the bounds. Agents store the sample,
so that a saturated tanh is never inverted. Lower-precision floats are cast to float32 before any
sum.
"""

import math
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl.losses.actor_critic import categorical_entropy
from jaxrl.losses.masking import at_least_float32, weights
from jaxrl.tuning import softmax

__all__ = ["Categorical", "Distribution", "Gaussian", "MultiCategorical"]


@runtime_checkable
class Distribution(Protocol):
    """The interface of what a policy head returns. Any class with these five methods fits it."""

    def sample(self, key: Array) -> Array:
        """Draws one sample for each element of the batch."""

    def mode(self) -> Array:
        """Returns the sample that a greedy policy takes."""

    def action(self, sample: Array) -> Array:
        """Converts a sample to the action that the environment receives."""

    def log_prob(self, sample: Array) -> Array:
        """Returns the log-probability of each sample in the batch."""

    def entropy(self) -> Array:
        """Returns the entropy of each distribution in the batch."""


class Categorical(NamedTuple):
    """A distribution over n discrete actions."""

    logits: Array  # [..., n]

    def masked(self, allowed: Array | None) -> "Categorical":
        """Forbids the actions that are not `allowed`. If none is allowed, the result is uniform.

        If `allowed` holds numbers instead of booleans, they multiply the probabilities, which are
        then normalised again.
        """
        if allowed is None:
            return self
        allowed, logits = weights(allowed), at_least_float32(self.logits)
        if allowed.dtype != bool:
            logits += jnp.log(allowed)
        return Categorical(jnp.where(allowed, logits, -1e30))

    def sample(self, key: Array) -> Array:
        return self.perturbed(jax.random.gumbel(key, self.logits.shape))

    def perturbed(self, gumbel: Array) -> Array:
        """Returns the sample for the given [..., n] Gumbel noise."""
        return softmax.argmax(at_least_float32(self.logits) + gumbel)

    def mode(self) -> Array:
        return softmax.argmax(self.logits)

    def action(self, sample: Array) -> Array:
        return sample

    def log_prob(self, sample: Array) -> Array:
        """Returns the log-probability, or 0 for an out-of-range sample such as the label -100."""
        return softmax.log_prob_of(at_least_float32(self.logits), sample)

    def entropy(self) -> Array:
        return categorical_entropy(self.logits)


class MultiCategorical(NamedTuple):
    """Several independent categorical distributions, with samples stacked on the last axis."""

    parts: tuple[Categorical, ...]

    @staticmethod
    def split(logits: Array, sizes: tuple[int, ...]) -> "MultiCategorical":
        """Splits [..., sum(sizes)] logits into one `Categorical` for each size."""
        return MultiCategorical(
            tuple(map(Categorical, jax.lax.split(logits, sizes, logits.ndim - 1)))
        )

    def sample(self, key: Array) -> Array:
        keys = jax.random.split(key, len(self.parts))
        return jnp.stack([part.sample(keys[i]) for i, part in enumerate(self.parts)], -1)

    def perturbed(self, gumbel: Array) -> Array:
        """Returns the sample for the given [..., sum(sizes)] Gumbel noise."""
        noises = jax.lax.split(gumbel, [p.logits.shape[-1] for p in self.parts], gumbel.ndim - 1)
        return jnp.stack([p.perturbed(x) for p, x in zip(self.parts, noises, strict=True)], -1)

    def mode(self) -> Array:
        return jnp.stack([part.mode() for part in self.parts], -1)

    def action(self, sample: Array) -> Array:
        return sample

    def log_prob(self, sample: Array) -> Array:
        return jnp.stack([p.log_prob(sample[..., i]) for i, p in enumerate(self.parts)]).sum(0)

    def entropy(self) -> Array:
        return jnp.stack([part.entropy() for part in self.parts]).sum(0)


class Gaussian(NamedTuple):
    """A diagonal Gaussian whose actions are clipped to the bounds, or squashed into them.

    With `stretch`, the samples -1 and 1 map to the two bounds, wherever both are finite.
    """

    mean: Array  # [..., d]
    log_std: Array  # [..., d]
    low: ArrayLike = -math.inf  # in the action's own shape, of d entries
    high: ArrayLike = math.inf
    squash: bool = False
    stretch: bool = False

    def sample(self, key: Array) -> Array:
        return self.perturbed(jax.random.normal(key, self.mean.shape))

    def perturbed(self, normal: Array) -> Array:
        """Returns the sample for the given [..., d] standard normal noise."""
        return at_least_float32(self.mean) + jnp.exp(at_least_float32(self.log_std)) * normal

    def mode(self) -> Array:
        return at_least_float32(self.mean)

    def action(self, sample: Array) -> Array:
        sample, low, high = at_least_float32(sample), jnp.asarray(self.low), jnp.asarray(self.high)
        if low.size == sample.shape[-1]:
            sample = sample.reshape(*sample.shape[:-1], *low.shape)
        if self.squash:
            return low + (high - low.astype(sample.dtype)) * (jnp.tanh(sample) + 1) / 2
        bounded = self.stretch & jnp.isfinite(low) & jnp.isfinite(high)
        half_low, half_high = jnp.where(bounded, low, -1) / 2, jnp.where(bounded, high, 1) / 2
        sample = half_low + half_high + (half_high - half_low) * sample
        return jnp.clip(sample, low, high)

    def sample_of(self, action: Array) -> Array:
        """Inverts `action`. The action is first clipped to the bounds."""
        low, high = (jnp.ravel(jnp.asarray(x, jnp.float32)) for x in (self.low, self.high))
        action = jnp.clip(action.reshape(self.mean.shape), low, high)
        bounded = (self.stretch | self.squash) & jnp.isfinite(low) & jnp.isfinite(high)
        half_low, half_high = jnp.where(bounded, low, -1) / 2, jnp.where(bounded, high, 1) / 2
        sample = (action - half_low - half_high) / jnp.where(low < high, half_high - half_low, 1)
        return jnp.arctanh(jnp.clip(sample, -0.999, 0.999)) if self.squash else sample

    def log_prob(self, sample: Array) -> Array:
        """Returns the log-density of the sample, or with `squash` the log-density of its tanh."""
        sample, log_std = at_least_float32(sample), at_least_float32(self.log_std)
        z = (sample - self.mean) * jnp.exp(-log_std)
        density = -(z**2) / 2 - log_std - math.log(2 * math.pi) / 2
        if self.squash:
            # This is log(1 - tanh(x)^2), in a form that stays finite when the tanh saturates.
            density -= 2 * (math.log(2) - sample - jax.nn.softplus(-2 * sample))
        return density.sum(-1)

    def entropy(self) -> Array:
        """The entropy before any clipping or squashing."""
        return (at_least_float32(self.log_std) + math.log(2 * math.pi * math.e) / 2).sum(-1)


class Joint(NamedTuple):
    """A distribution over actions with independent discrete and continuous parts.

    A sample is one float vector, with the discrete part first.
    """

    discrete: MultiCategorical
    continuous: Gaussian

    def sample(self, key: Array) -> Array:
        keys = jax.random.split(key)
        return _joined(self.discrete.sample(keys[0]), self.continuous.sample(keys[1]))

    def perturbed(self, noise: Array) -> Array:
        """Returns the sample for the given noise: Gumbel for the logits, followed by normal."""
        gumbel, normal = self._split(noise)
        return _joined(self.discrete.perturbed(gumbel), self.continuous.perturbed(normal))

    def mode(self) -> Array:
        return _joined(self.discrete.mode(), self.continuous.mode())

    def action(self, sample: Array) -> Array:
        choices, numbers = self._split(sample)
        return _joined(choices, self.continuous.action(numbers))

    def sample_of(self, action: Array) -> Array:
        choices, numbers = self._split(action)
        return _joined(choices, self.continuous.sample_of(numbers))

    def log_prob(self, sample: Array) -> Array:
        choices, numbers = self._split(sample)
        return self.discrete.log_prob(choices.astype(jnp.int32)) + self.continuous.log_prob(numbers)

    def entropy(self) -> Array:
        return self.discrete.entropy() + self.continuous.entropy()

    def _split(self, x: Array) -> list[Array]:
        return jnp.split(x, [x.shape[-1] - self.continuous.mean.shape[-1]], -1)


def _joined(choices: Array, numbers: Array) -> Array:
    return jnp.concatenate([choices.astype(numbers.dtype), numbers], -1)


def first_row(policy: Any) -> Any:
    """Removes a distribution's leading axis of size 1. A Gaussian's bounds have no such axis."""
    if isinstance(policy, Gaussian):
        return policy._replace(mean=policy.mean[0], log_std=policy.log_std[0])
    if isinstance(policy, Joint):
        return Joint(*map(first_row, policy))
    return jax.tree.map(lambda x: x[0], policy)


# The built-in distributions can also sample from noise drawn beforehand, with `perturbed`.
Perturbable = Categorical | MultiCategorical | Gaussian | Joint
