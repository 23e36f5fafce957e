"""Our own environments, in pure JAX."""

from jaxrl.types import Env

# Each name, with the options that it stands for.
TASKS: dict[str, Env] = {}
