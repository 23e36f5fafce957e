"""flax.linen modules: layers, torsos (encoders), recurrent cores, heads and special networks."""

import functools

from jaxrl.importing import submodule

__getattr__ = functools.partial(submodule, __name__)
