"""The tests that every agent must pass, which you can also run on your own agent.

`Contract` is imported on first use, so that `from jaxrl import *` does not need chex.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from jaxrl.importing import submodule

if TYPE_CHECKING:
    from jaxrl.testing.contract import Contract

__all__ = ["Contract"]


def __getattr__(name: str) -> Any:
    if name != "Contract":
        return submodule(__name__, name)
    if not importlib.util.find_spec("chex"):
        raise ImportError(
            "jaxrl.testing needs chex. "
            "In the folder of jaxrl's source, run: pip install '.[testing]'"
        )
    return submodule(__name__, "contract").Contract
