"""flax.linen modules: layers, torsos, recurrent cores, heads, and one file per special network."""

import functools

from jaxrl.importing import submodule

__getattr__ = functools.partial(submodule, __name__)
