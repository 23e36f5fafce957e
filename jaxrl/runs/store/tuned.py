"""Stores the results of `jaxrl bench --tune` in the user's cache folder."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import tomli_w

from jaxrl.errors import BadInput, warn
from jaxrl.runs.config.layers import Config, read_config
from jaxrl.runs.store.folder import write_whole
from jaxrl.settings import parse_values, settings_of
from jaxrl.tuning.choice import PLAIN, current

TUNED = ("tuning", "devices")  # what `jaxrl bench --tune` decides


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl"


def store_winner(config: Config, winner: Mapping[str, Any]) -> Path:
    path = _winner_path(config)
    write_whole(path, tomli_w.dumps(winner))
    return path


def with_winner(config: Config) -> Config:
    """Applies the stored result of `jaxrl bench --tune` to settings that the user has not set."""
    # Each host of a cluster has its own cache, and all must compile the same program.
    is_open = config.run.tuning is None and current() != PLAIN and jax.process_count() == 1
    if not is_open or not (path := _winner_path(config)).exists():
        return config
    known = settings_of(type(config.run))
    stored = read_config(path)
    try:
        winner = parse_values({name: known[name] for name in TUNED}, stored)
    except BadInput as error:
        raise BadInput(f"{path} is damaged. {error} Remove it, or tune again.") from None
    winner = {name: value for name, value in winner.items() if name not in config.given}
    shown = ", ".join(f"{name} {value}" for name, value in winner.items())
    warn(f"Using what `jaxrl bench --tune` found: {shown}. `--tuning default` leaves it out.")
    return config.with_values(winner | ({"auto_devices": True} if "devices" in winner else {}))


def _winner_path(config: Config) -> Path:
    """Returns the file for this machine and compiled program.

    Float settings and the number of steps do not change the program, and so do not affect the name.
    """
    shaping = {
        name: value
        for name, value in config.program_settings().items()
        if name not in TUNED and not isinstance(value, float)
    }
    machine = jax.__version__, jax.devices()[0].device_kind, jax.device_count()
    program = (
        config.agent,
        config.env,
        sorted(config.env_options.items()),
        shaping,
        config.run_count,
    )
    name = hashlib.sha256(repr((machine, program)).encode()).hexdigest()[:16]
    return cache_folder() / "tuned" / f"{name}.toml"
