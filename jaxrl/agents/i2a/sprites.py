"""Places the sprites (moving objects) in predicted frames, and measures the accuracy of that."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.losses.masking import masked_mean
from jaxrl.tuning.softmax import argmax

MOST_COUNTED = 8  # the most copies of one sprite in a frame; finding more would need a sort


def likeliest_cells(logits: Array, sprites: Sequence[tuple[int, ...]]) -> Array:
    """Chooses each cell's class: [..., H, W, classes] -> [..., H, W].

    Each cell gets its most likely class, except for sprites. A sprite that may move in three
    directions is unlikely in each single cell, and would vanish. The number of copies of a sprite
    is therefore the sum of its probabilities, and they go in its most likely cells. Sprites that
    are earlier in the list cover later ones.
    """
    if not sprites:
        return argmax(logits)
    columns = jnp.unstack(jax.lax.collapse(logits, -3, -1), axis=-1)  # each [..., H * W]

    def likeliest(classes: Sequence[int]) -> Array:
        best, top = jnp.full(columns[0].shape, classes[0]), columns[classes[0]]
        for each in classes[1:]:
            best, top = jnp.where(columns[each] > top, each, best), jnp.maximum(columns[each], top)
        return best

    largest = functools.reduce(jnp.maximum, columns)
    odds = [jnp.exp(column - largest) for column in columns]
    cells = likeliest([c for c in range(len(columns)) if not any(c in each for each in sprites)])
    for classes in reversed(sprites):
        shown = _expected_places(jnp.divide(sum(odds[each] for each in classes), sum(odds)))
        cells = jnp.where(shown, likeliest(classes), cells)
    return cells.reshape(logits.shape[:-1])


def _expected_places(chances: Array) -> Array:
    """Marks the n most likely of [..., cells], where n is the sum of their probabilities."""
    count, cells = chances.sum(-1, keepdims=True).round(), chances.shape[-1]
    best = jax.lax.top_k(chances, min(MOST_COUNTED, cells))[1]
    best = jnp.where(jnp.arange(best.shape[-1]) < count, best, -1)
    counted = (best[..., None] == jnp.arange(cells)).any(-2)
    return jnp.where(count > MOST_COUNTED, chances > 0.5, counted)


def placement_accuracy(
    guess: Array, cells: Array, classes: tuple[int, ...], mask: Array, axis_name: str | None
) -> Array:
    """Returns the fraction of frames in which `guess` has these classes in exactly the right cells.

    Only frames that contain the classes count. The result is NaN if there are none.
    """
    guessed, shown = ((x[..., None] == jnp.array(classes)).any(-1) for x in (guess, cells))
    counted = mask & shown.any((-2, -1))
    right = counted & (guessed == shown).all((-2, -1))
    return masked_mean(right, None, axis_name) / masked_mean(counted, None, axis_name)
