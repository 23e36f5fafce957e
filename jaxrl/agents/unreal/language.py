"""The encoder that turns an instruction into a vector."""

import functools
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrl.networks.memory import Core
from jaxrl.tuning import skipping

Reader = Literal["lstm", "one-hot", "none"]


class Language(nn.Module):
    """An LSTM over word embeddings, which returns its state at the last non-padding word.

    The other values of `reader` are for control experiments. They keep the embedding, because
    language prediction uses it.
    """

    vocabulary: int
    word_size: int
    size: int
    dtype: DTypeLike
    reader: Reader = "lstm"

    def setup(self) -> None:
        self.embed = nn.Embed(
            self.vocabulary, self.word_size, embedding_init=nn.initializers.normal(1.0)
        )
        self.lstm = Core("lstm", self.size, self.dtype)

    def __call__(self, mission: Array) -> Array:
        """[..., words] -> [..., features]; zero if there are no words."""
        if self.reader == "none":
            return jnp.zeros((*mission.shape[:-1], self.size), jnp.float32)
        if self.reader == "one-hot":
            words = jax.nn.one_hot(mission - 1, self.vocabulary - 1, dtype=jnp.float32)
            return words.reshape(*mission.shape[:-1], -1)
        if self.is_initializing():
            return _read(self.lstm, self.embed, self.size, mission)
        lstm, embed = (
            functools.partial(module.apply, weights)
            for module, weights in (self.lstm.unbind(), self.embed.unbind())
        )
        form = _read_until_padding if skipping.pays(mission.shape[-1]) else _read
        read = functools.partial(form, lstm, embed, self.size)
        return skipping.once_for_each_stretch(read, mission)


def _read(lstm: Any, embed: Any, size: int, mission: Array) -> Array:
    """The unoptimised version, which reads every word of every sample."""
    words = jnp.moveaxis(mission, -1, 0)
    empty = jnp.zeros((*words.shape[1:], size), jnp.float32)
    _, states = lstm((empty, empty), embed(words), jnp.zeros(words.shape, bool))
    code = empty
    for word, state in zip(words, states, strict=True):
        code = jnp.where(word[..., None] > 0, state, code)
    return code


def _read_until_padding(lstm: Any, embed: Any, size: int, mission: Array) -> Array:
    """Reads as `_read` does, but stops after the longest instruction in the batch."""

    def step(carry: tuple[Any, Array], word: Array) -> tuple[Any, Array]:
        memory, states = lstm(carry[0], embed(word[None]), jnp.zeros((1, *word.shape), bool))
        return memory, jnp.where(word[..., None] > 0, states[0], carry[1])

    words = jnp.moveaxis(mission, -1, 0)
    empty = jnp.zeros((*words.shape[1:], size), jnp.float32)
    said = (words > 0).reshape(len(words), -1).any(1)
    longest = (said * jnp.arange(1, len(words) + 1)).max()
    return skipping.fold_first(longest, step, ((empty, empty), empty), words)[1]
