"""What agents share: `fit`, optimisers, shuffling, a replay, running statistics and wrapping."""

import functools

from jaxrl.importing import submodule

__getattr__ = functools.partial(submodule, __name__)
