"""How a config names its agent and environment, and which of those names are safe to load."""

import inspect
import re
from collections.abc import Mapping
from os.path import isdir
from typing import Any, get_args

import jax

from jaxrl.agents import AGENTS, WRAPPERS
from jaxrl.envs.registry import names_code
from jaxrl.envs.suites.envpool import EnvpoolEnv
from jaxrl.envs.wrappers import (
    ActionRepeat,
    EnvWrapper,
    FrameStack,
    ImageLayout,
    RandomStarts,
    StickyActions,
    TerminalLimit,
    TimeLimit,
    TransformReward,
)
from jaxrl.errors import BadInput, unknown
from jaxrl.importing import import_named
from jaxrl.settings import settings_of
from jaxrl.types import Agent, Env

AgentSource = str | Agent | type[Agent]
_FROM_PYTHON = "from Python: "  # marks an agent or environment that was passed as an object


def is_own_agent(name: Any) -> bool:
    """Returns whether an agent name means a user's code: my_module:Class or a Python object."""
    return isinstance(name, str) and ":" in name


def is_own_env(name: Any) -> bool:
    """Returns whether an environment name means a user's code: a factory or a Python object."""
    return isinstance(name, str) and (name.startswith(_FROM_PYTHON) or names_code(name))


def is_own_teacher(name: Any) -> bool:
    """Returns whether this teacher is my_module:function, as opposed to a folder."""
    return isinstance(name, str) and bool(re.fullmatch(r"[\w.]+:\w+", name)) and not isdir(name)


def agent_class(name: str) -> type[Agent]:
    """Returns a built-in agent class by its name, or a user's class given as my_module:Class."""
    if name in AGENTS:
        return AGENTS[name]
    if not is_own_agent(name):
        raise unknown("agent", name, AGENTS)
    found = import_named(name, "Class")
    if not (isinstance(found, type) and issubclass(found, Agent)):
        raise BadInput(f"{name} is not an agent's class. Name a subclass of jaxrl.types.Agent.")
    return found


def unwrapped(agent: AgentSource) -> tuple[str, Agent, dict[str, Any]]:
    """Returns an agent's name, the agent without wrappers, and its settings if it is an object."""
    if isinstance(agent, str):
        return agent, _with_defaults(agent_class(agent)), {}
    if isinstance(agent, type):
        return *unwrapped(_with_defaults(agent))[:2], {}
    values: dict[str, Any] = {}
    inner: Any = agent
    for switch, wrapper in reversed(WRAPPERS.items()):
        values[switch] = type(inner) is wrapper
        if values[switch]:
            values |= {f"{switch}_{name}": getattr(inner, name) for name in settings_of(wrapper)}
            inner = inner.agent
    own = {name: getattr(inner, name) for name in settings_of(type(inner))}
    # The teacher or data set does not affect the agent's name, since the agent acts without it.
    lessons = {x: getattr(inner, x) for x in ("teacher", "dataset") if x in vars(inner)}
    ours = [(name, cls) for name, cls in AGENTS.items() if cls is type(inner)]
    names = [name for name, cls in ours if cls(**own, **lessons) == inner]
    return names[0] if names else _FROM_PYTHON + type(inner).__name__, inner, values | own


def lineage(cls: type[Agent]) -> tuple[str | None, set[str]]:
    """Returns the nearest built-in agent that `cls` derives from, and the settings that `cls` adds.

    The class takes the presets of that built-in agent. A tuned preset does not change the settings
    that the class declares itself.
    """
    names, declared = {ours: name for name, ours in AGENTS.items()}, set[str]()
    for parent in cls.__mro__:
        if parent in names:
            return names[parent], declared
        declared |= set(inspect.get_annotations(parent))
    return None, declared


def own_text_defaults(cls: type[Agent], values: Mapping[str, Any]) -> list[str]:
    """Returns the settings of a user's class that are at a text default, which may be a secret."""
    declared = lineage(cls)[1]
    return [
        name
        for name, setting in settings_of(cls).items()
        if name in declared and str in (setting.kind, *get_args(setting.kind))
        if isinstance(default := setting.default, str | tuple)
        if values.get(name) in (default, list(default))  # a config file holds tuples as lists
    ]


def env_name(env: Any) -> str:
    if isinstance(env, str):
        return env
    return _FROM_PYTHON + getattr(env, "__name__", type(env).__name__)


def made_of(env: Env) -> str:
    """Describes an environment by its base environment and the wrappers that change the task.

    The description tells objects of the same class apart. It includes no values from a user's own
    code, since those may be secret.
    """
    if not isinstance(env, EnvWrapper):
        inner = getattr(getattr(env, "game", env), "env", env)  # a library's own object
        name = env.task if isinstance(env, EnvpoolEnv) else type(inner).__name__
        shapes = [x.shape for x in jax.tree.leaves((env.spec.obs, env.spec.action))]
        return f"{name}{shapes}".replace(" ", "")
    if isinstance(env, FrameStack | ImageLayout | TerminalLimit | TransformReward):
        return made_of(env.env)
    is_ours = isinstance(env, ActionRepeat | RandomStarts | StickyActions | TimeLimit)
    values = [f",{x}" for name, x in vars(env).items() if is_ours and name != "env"]
    return f"{type(env).__name__}({made_of(env.env)}{''.join(values)})"


def agent_from_file(name: Any) -> str:
    """Returns the agent name from a file.

    Raises `BadInput` if it would run code named by the file.
    """
    if not isinstance(name, str):
        raise BadInput(f"No agent is named. Give one of: {', '.join(AGENTS)}.")
    if is_own_agent(name):
        raise _is_code("agent", name, "--agent my_module:Class (in Python, pass agent=)")
    return name


def env_from_file(name: Any) -> str:
    """Returns the environment name from a file.

    Raises `BadInput` if it would run code named by the file.
    """
    if not isinstance(name, str):
        raise BadInput("No environment is named. Give --env; `jaxrl list` shows the choices.")
    if is_own_env(name):
        raise _is_code("environment", name, "--env (env= in Python)")
    return name


def _is_code(kind: str, name: str, how: str) -> BadInput:
    return BadInput(
        f"The {kind} {name!r} is code, which a file is not allowed to run. "
        f"If you trust it, give it again with {how}."
    )


def _with_defaults(cls: type[Agent]) -> Agent:
    try:
        return cls()
    except TypeError as error:
        raise BadInput(f"{error}. Give every field a default, or pass an object.") from None
