"""Building blocks of agents: `fit`, optimisers, a replay buffer, statistics and wrappers."""

import functools

from jaxrl.importing import submodule

__getattr__ = functools.partial(submodule, __name__)
