"""Where the model puts the things that move, and how often it is right."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.losses.masking import masked_mean
from jaxrl.tuning.softmax import argmax

MOST_COUNTED = 8  # of one sprite in a frame; finding more would take a sort


def likeliest_cells(logits: Array, sprites: Sequence[tuple[int, ...]]) -> Array:
    """[..., H, W, classes] -> [..., H, W]: each cell's likeliest class, but for the sprites.

    Cell by cell, a sprite that may go three ways is likely in none, and would vanish. So each is
    shown as often as its probabilities add up to, in its likeliest cells. Earlier ones cover later.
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
    """[..., cells], true at as many of the likeliest as the chances add up to."""
    count, cells = chances.sum(-1, keepdims=True).round(), chances.shape[-1]
    best = jax.lax.top_k(chances, min(MOST_COUNTED, cells))[1]
    best = jnp.where(jnp.arange(best.shape[-1]) < count, best, -1)
    counted = (best[..., None] == jnp.arange(cells)).any(-2)
    return jnp.where(count > MOST_COUNTED, chances > 0.5, counted)


def placement_accuracy(
    guess: Array, cells: Array, classes: tuple[int, ...], mask: Array, axis_name: str | None
) -> Array:
    """Of the frames that show these classes, the share in which `guess` has them in exactly the
    right cells. It is NaN if there are none."""
    guessed, shown = ((x[..., None] == jnp.array(classes)).any(-1) for x in (guess, cells))
    counted = mask & shown.any((-2, -1))
    right = counted & (guessed == shown).all((-2, -1))
    return masked_mean(right, None, axis_name) / masked_mean(counted, None, axis_name)
