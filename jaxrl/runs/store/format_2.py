"""Reads the settings of jaxrl 0.1 and 0.2, whose checkpoints need no further migration."""

from typing import Any

from jaxrl import agents

# The settings that those releases lacked, with the values that give their behaviour.
_FORMER: dict[type, dict[str, Any]] = {
    agents.SAC: {},
}


def former_settings(agent: type) -> dict[str, Any]:
    """What a config of format 1 or 2 implies for this class of agent, which may be a user's."""
    found = [values for cls, values in _FORMER.items() if issubclass(agent, cls)]
    return {name: value for values in found for name, value in values.items()}
