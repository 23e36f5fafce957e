"""The settings that determine what a network computes, and so are loaded with its parameters."""

from typing import Any

import jax

from jaxrl.agents import AGENTS
from jaxrl.errors import BadInput
from jaxrl.learning.learner import Learner
from jaxrl.runs.config.layers import Config, known_settings
from jaxrl.runs.config.naming import lineage
from jaxrl.runs.store.edits import flat_settings
from jaxrl.runs.store.folder import Folder
from jaxrl.runs.store.results import planned_runs
from jaxrl.settings import settings_of
from jaxrl.training.abstract import abstract_env

# If one of these changed, the parameters would still fit but would compute something else.
_OF_THE_MODEL = ("model_history", "model_pools_events", "model_counts_sprites")
_OF_THE_NETWORK = (
    *("normalize_observations", "normalize_observations_clip", "curiosity_activation"),
    *("scale_observations", "scale_images", "observation_clip", "scale_actions"),
    *("activation", "squash", "layer_norm"),
    *("communicate", "gate", "comm_passes", "share_weights", "comm_mode", "comm_mask_zero"),
    *("action_scale", "reset_slots"),
    *("horizon", "dilation", "absolute_goals", "normalize_percept"),
    *("depth", "full_rollout", "copy_model", "encode_backward", "event_scale", *_OF_THE_MODEL),
    *("gate_vision", "reader"),
)
# These affect only the policy's standard deviation and the critic's units, so a new task may use
# other values.
_UNLESS_GIVEN = ("initial_std", "scale_rewards", "normalize_rewards", "standardize_targets")


def with_network_settings(config: Config) -> Config:
    """Takes the network settings from the folder given as `init_from` or `reuse`.

    Raises `BadInput` if the user has set one of them to a different value.
    """
    if (path := config.run.init_from or config.run.reuse) is None:
        return config
    folder, kind = Folder(path), type(config.prototype)
    table = folder.read_table()
    stored = flat_settings(table, kind) | planned_runs(folder, table)[0][1]
    known = {name: x for group in known_settings(kind).values() for name, x in group.items()}
    users = settings_of(kind).keys() - settings_of(AGENTS.get(lineage(kind)[0] or "", Learner))
    taken = {*_OF_THE_NETWORK, *(name for name in _UNLESS_GIVEN if name not in config.given)}
    ours = (taken if config.run.init_from else set(_OF_THE_MODEL)) - users
    for name in filter(stored.__contains__, known):
        if name not in ours and not (name in users and config.run.init_from):
            continue
        then = known[name].parse(stored[name])
        for now in config.sweep.get(name, [config.values[name]]):
            if now == then or (name in users and not _changes_function(config, name, then, now)):
                continue
            if name in config.given:
                raise BadInput(
                    f"{name} is {now}, but the parameters in {path} were trained with {then}, and "
                    f"would compute something else. Set it to {then}."
                )
            config = config.with_values({name: then})
    return config


def _changes_function(config: Config, name: str, *values: Any) -> bool:
    """Returns whether a setting of a user's agent changes its greedy action but not its shapes."""
    env, key = abstract_env(config.make_env({})), jax.random.key(0)
    row = jax.eval_shape(env.reset, key, 0.0)[1]

    def lowered(value: Any) -> tuple[Any, str]:
        agent, spec = config.make_agent({name: value}), env.spec
        state = jax.eval_shape(lambda: agent.init(spec, key).replace(per_env=None))
        memory = jax.eval_shape(lambda: agent.initial_memory(spec))
        act = jax.jit(lambda s, m, x: agent.act(s, m, x, agent.noise(spec, key), True)[:2])
        return jax.tree.leaves(state), act.lower(state, memory, row).as_text()

    (shapes, program), (other_shapes, other_program) = map(lowered, values)
    return shapes == other_shapes and program != other_program
