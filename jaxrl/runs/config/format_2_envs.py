"""Adds settings to a config of format 1 or 2, so that its environment behaves as it did then."""

import contextlib
import copy
import re
import zipfile
from pathlib import Path
from typing import Any

from jaxrl.envs.registry import names_code

Table = dict[str, Any]

# These tasks repeated each action by themselves, and `action_repeat` multiplied that number.
_OWN_REPEATS = {"playground:AlohaSinglePegInsertion": 2, "playground:PandaRobotiqPushCube": 4}
# These tasks treated their time limits as terminations.
_TERMINAL_LIMITS = re.compile(r"jaxmarl:(coin_game|(ant|halfcheetah|hopper|humanoid|walker2d)_.*)")
# In these envpool tasks, the actor could see `privileged_state`.
_PRIVILEGED_STATE = re.compile(
    r"(envpool:)?(MuJoCoPlayground/)?"
    r"(Apollo|BerkeleyHumanoid|G1Joystick|Go1|LeapCube|AeroCube|SpotFlat|T1Joystick)"
)


def migrated(table: Table, path: Path) -> Table:
    """Migrates the table that was read from `path`. Malformed entries are left for `resolve`."""
    table, env = copy.deepcopy(table), str(table.get("env"))
    parts = [table.get(name, {}) for name in ("env_options", "env_defaults", "sweep")]
    if not all(isinstance(part, dict) for part in parts):
        return table
    options, defaults, sweep = parts
    chosen = {*options, *(name.removeprefix("env.") for name in sweep)}

    _keep_repeats(table, sweep, _OWN_REPEATS.get(env, 1))
    if _TERMINAL_LIMITS.fullmatch(env):
        table["terminal_limit"] = True
    if env.startswith("xminigrid:") and chosen & {"height", "width"} and "max_steps" in defaults:
        options["max_steps"] = defaults.pop("max_steps")  # it did not depend on the grid size
    task = env if env.startswith("envpool:") else str(defaults.get("task_name"))
    is_code = names_code(env) or env.startswith("from Python: ")
    drew = "observe_randomized" in chosen or (is_code and _observed_draws(path.parent))
    if drew or _PRIVILEGED_STATE.match(task):
        options.setdefault("actor_sees_privileged", True)
    if is_code:  # a text default may be a secret, so it is not copied
        for name in [name for name, x in defaults.items() if isinstance(x, str) and x != "none"]:
            del defaults[name]
    return table | ({"env_options": options} if options else {})


def for_agent(table: Table, env: str, agent: object) -> Table:
    """Lets an agent without its own critic see Playground's privileged entries, as it did then."""
    options = table.get("env_options", {})
    if hasattr(agent, "privileged") or not isinstance(options, dict):
        return table
    shown = {"env_options": {"actor_sees_privileged": True} | options}
    return table | shown if env.startswith("playground:") else table


def _keep_repeats(table: Table, sweep: Table, own: int) -> None:
    def total(asked: Any) -> Any:
        return asked * own if type(asked) is int else asked

    if "action_repeat" in table:
        asked = table["action_repeat"]
        table["action_repeat"] = "none" if asked == 1 else total(asked)
    if isinstance(sweep.get("action_repeat"), list):
        sweep["action_repeat"] = list(map(total, sweep["action_repeat"]))


def _observed_draws(folder: Path) -> bool:
    """Returns whether a user's code turned `observe_randomized` on, which only a checkpoint shows.

    In that case the privileged entry appears only in the stored time steps. A physics suite's
    privileged entry also appears in the simulator's state.
    """
    for file in (folder / "environments.npz", *folder.glob("checkpoints/*/*/environments.npz")):
        with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
            found = [x for x in archive.namelist() if x.endswith("/obs/privileged.npy")]
            return bool(found) and all("/timestep/" in name for name in found)
    return False
