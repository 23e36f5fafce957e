"""The run settings `teacher` and `dataset`, which name what a student learns from."""

import dataclasses
import os

from jaxrl.agents import BC, DAgger
from jaxrl.errors import BadInput
from jaxrl.importing import import_named
from jaxrl.runs.config.layers import Config
from jaxrl.runs.config.naming import is_own_agent, is_own_env, is_own_teacher
from jaxrl.runs.deploy.policy import Policy
from jaxrl.runs.store.folder import Folder


def with_teacher(config: Config, is_trusted: bool) -> Config:
    """Hands the agent what they name. A teacher that is code runs only if it `is_trusted`."""
    agent, teacher, dataset = config.prototype, config.run.teacher, config.run.dataset
    if dataset is not None and not isinstance(agent, BC):
        raise BadInput(f"dataset is for the agent bc, and not {config.agent}. Leave it out.")
    if teacher is not None and not isinstance(agent, DAgger):
        raise BadInput(f"teacher is for the agent dagger, and not {config.agent}. Leave it out.")
    if dataset is not None:
        agent = agent.replace(dataset=dataset)
    if teacher is not None and is_own_teacher(teacher):
        if not is_trusted:
            raise BadInput(
                f"The teacher {teacher!r} is code, which a file is not allowed to run. If you "
                "trust it, give it again with --teacher (teacher= in Python)."
            )
        agent = agent.replace(teacher=import_named(teacher, "function"))
    elif teacher is not None:
        agent = agent.replace(teacher=_trained(config, teacher))
    return dataclasses.replace(config, prototype=agent)


def _trained(config: Config, path: str) -> Policy:
    """A folder may not name code, so the student's own environment stands in for one stored."""
    table = Folder(path).read_table()
    if is_own_agent(table.get("agent")):
        raise BadInput(
            f"The agent in {os.fspath(path)} is your own code. In Python, give DAgger "
            "teacher=jaxrl.Policy.load(folder, agent=...)."
        )
    theirs, own = (x.get("action_repeat") for x in (table, config.values))
    if len({x if isinstance(x, int) else 1 for x in (theirs, own)}) > 1:
        raise BadInput(
            f"The teacher was trained with action_repeat {theirs}. Give the student that."
        )
    return Policy.load(path, env=config.env_source if is_own_env(table.get("env")) else None)
