"""Encodes MiniGrid's and BabyAI's observations for a network. All of it runs on the device."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.spaces import Box, MultiDiscrete
from jaxrl.types import PyTree

_WORDS = """
    a after and at avoid ball behind blue box door end fetch find from front get go goal green grey
    hallway in key lava left matching maze must near next object of on open opening pick purple put
    reach red right room rooms square the then to traverse unlock up use yellow you your
"""
VOCABULARY = ("", "?", *_WORDS.split())  # padding, any other word, and the words of all missions
_CODES = (11, 6, 3)  # how many kinds of object, colours and door states a cell can show
_BASE = 31


def observation_spaces(task: str, spaces: PyTree) -> PyTree:
    """The spaces of `encode`'s results, given the task's own."""
    # The longest missions join four instructions of 17 words. All others have at most 19 words.
    length = 72 if re.search("Seq|Boss", task) else 20
    return {
        **spaces,
        "image": Box((*spaces["image"].shape[:2], sum(_CODES)), bool, 0, 1),
        "mission": MultiDiscrete((len(VOCABULARY),) * length),
    }


def encode(obs: PyTree, spaces: PyTree) -> PyTree:
    """Encodes a batch: each cell's three codes become one-hot planes, and the text word ids."""
    planes = [jax.nn.one_hot(obs["image"][..., i], n, dtype=bool) for i, n in enumerate(_CODES)]
    mission = jax.vmap(tokenize, (0, None))(obs["mission"], spaces["mission"].shape[0])
    return {**obs, "image": jnp.concatenate(planes, -1), "mission": mission}


def tokenize(text: Array, length: int) -> Array:
    """Bytes -> [length] indices into VOCABULARY, padded with 0. Only letters make words.

    >>> ids = tokenize(jnp.array(list(b"Go to the zebra, then"), jnp.uint8), 6)
    >>> [VOCABULARY[i] for i in ids]
    ['go', 'to', 'the', '?', 'then', '']
    """
    letters = text.astype(jnp.uint32) | 0x20  # in lower case
    is_letter = (letters >= ord("a")) & (letters <= ord("z"))
    starts = is_letter & ~jnp.pad(is_letter[:-1], (1, 0))
    index = jnp.arange(len(text))
    place = index - jax.lax.cummax(jnp.where(starts, index, 0))  # within the word
    terms = jnp.where(is_letter, letters * jnp.asarray(_powers(len(text)))[place], 0)
    hashes = jax.ops.segment_sum(terms, starts.cumsum() - 1, length)
    matches = hashes[:, None] == np.array([_hash(word) for word in VOCABULARY], np.uint32)
    return jnp.where(matches.any(-1), matches.argmax(-1), VOCABULARY.index("?")).astype(jnp.int32)


def _powers(count: int) -> np.ndarray:
    return np.array([pow(_BASE, i, 2**32) for i in range(count)], np.uint32)


def _hash(word: str) -> int:
    return sum(byte * _BASE**i for i, byte in enumerate(word.encode())) % 2**32
