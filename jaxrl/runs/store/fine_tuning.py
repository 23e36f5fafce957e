"""The run setting `init_from`, which starts new runs from the parameters in another run folder."""

import re
from collections.abc import Callable

import jax
import numpy as np

from jaxrl.errors import BadInput
from jaxrl.runs.store import format_1
from jaxrl.runs.store.checkpoints import Checkpoints
from jaxrl.runs.store.edits import check_not_deleted
from jaxrl.runs.store.folder import Folder
from jaxrl.runs.store.names import layer_of, layers
from jaxrl.runs.store.results import planned_runs
from jaxrl.runs.store.schema import PERSISTENT, POLICY, Roles, by_path, lay_out
from jaxrl.training.loop import without_lag
from jaxrl.training.program import Program
from jaxrl.types import TrainState

# These arrays describe the old task's rewards, environment or schedule, and would be misleading on
# a new task.
_OF_THE_TASK = re.compile(
    rf"({PERSISTENT}|normalize_rewards|curiosity/errors|agent/returns|agent(/agent)?/recent)/"
    "|.*/scales/(rewards|returns)/|agent/exploration$|agent/model/log_temperature$"
)


class Source:
    """The policies in a run folder. Reading them needs neither its agent nor its environment."""

    def __init__(self, path: str, warn: Callable[[str], None]) -> None:
        self.folder, self.warn = Folder(path), warn
        self.table = self.folder.read_table()
        self.runs = planned_runs(self.folder, self.table)
        everything = [list(range(len(self.runs)))]
        self.groups = self.folder.read_groups(len(self.runs), warn) or everything
        self._policies: dict[int, dict[str, np.ndarray]] = {}

    def run_for(self, seed: int) -> int:
        """Returns the number of the first run with this seed, or 0 if there is none."""
        return next((number for number, run in enumerate(self.runs) if run[0] == seed), 0)

    def policy(self, run: int) -> dict[str, np.ndarray]:
        """Returns one run's latest parameters and observation statistics, by their stored names."""
        [group] = [number for number, members in enumerate(self.groups) if run in members]
        if group not in self._policies:
            saved = Checkpoints(self.folder.checkpoints, group).restore(self.warn, to_train=False)
            if saved is None:
                check_not_deleted(self.folder, self.groups)
            if saved is None or saved.record["stage"] + 1 < (saved.record["stages"] or 0):
                raise BadInput(
                    f"{self.folder.path} has no checkpoint of its agent yet. Wait for one, or "
                    "continue the run with `jaxrl resume`."
                )
            roles = format_1.roles_from(self.table | self.runs[run][1])
            self._policies[group] = saved.parts("latest", roles)[POLICY]
        place = self.groups[group].index(run)
        return {name: x[place] for name, x in self._policies[group].items() if _carries(name, x)}


class Transfer:
    """The layers that one group takes from a source. Raises `BadInput` if too few of them fit."""

    def __init__(self, source: Source, program: Program, seeds: list[int], staged: bool) -> None:
        self.path, self.runs = source.folder.path, [source.run_for(seed) for seed in seeds]
        self.policies = [source.policy(run) for run in self.runs]
        arrays = by_path(program.template)
        shapes = {path: x.shape for path, x in arrays.items()}
        layout = lay_out(shapes, Roles.of(program.agents, program.template))
        self.names = {
            path: piece.name
            for path, [piece, *_] in layout.items()
            if piece.part == POLICY and _carries(piece.name, arrays[path])
        }
        wanted = layers({name: shapes[path] for path, name in self.names.items()})
        stored = layers({name: x.shape for name, x in self.policies[0].items()})
        self.taken = [layer for layer in wanted if stored.get(layer) == wanted[layer]]
        self.unused = [layer for layer in stored if layer not in wanted]
        self.fresh = [
            f"{layer} ({_difference(wanted[layer], stored.get(layer))})"
            for layer in wanted
            if layer not in self.taken
        ]
        if not any(x.partition("/")[0] == "agent" and "/scales/" not in x for x in self.taken):
            raise BadInput(
                f"None of the agent's weights in {self.path} fit: {', '.join(self.fresh[:3])}. "
                "Give the agent and the network settings that its config.toml has."
            )
        if staged and self.fresh:
            raise BadInput(
                f"init_from skips this agent's earlier stages, so all of {self.path} must fit, but "
                f"{self.fresh[0]} does not. Give the settings that its config.toml has."
            )

    def applied(self, state: TrainState) -> TrainState:
        """Returns a newly initialised state with all the layers that fit copied into it."""
        leaves = by_path(state)
        for path, name in self.names.items():
            if layer_of(name) in self.taken:
                stacked = np.stack([policy[name] for policy in self.policies])
                leaves[path] = stacked.astype(leaves[path].dtype)
        return without_lag(jax.tree.unflatten(jax.tree.structure(state), leaves.values()))

    def report(self) -> str:
        runs = list(map(str, dict.fromkeys(self.runs)))
        lists = {"Taken": self.taken, "Made anew": self.fresh, "Not used": self.unused}
        lines = [f"  {title}: {', '.join(each)}" for title, each in lists.items() if each]
        title = f"Starting from run{'s' * (len(runs) > 1)} {', '.join(runs)} of {self.path}."
        return "\n".join([title, *lines])


def _carries(name: str, array: np.ndarray) -> bool:
    """Returns whether an array is transferred. Integer arrays are counts, which start again."""
    return not _OF_THE_TASK.match(name) and jax.dtypes.issubdtype(array.dtype, np.floating)


def _difference(
    wanted: dict[str, tuple[int, ...]], stored: dict[str, tuple[int, ...]] | None
) -> str:
    if stored is None:
        return "it has none"
    differing = [word for word in wanted | stored if wanted.get(word) != stored.get(word)]
    word = "kernel" if "kernel" in differing else differing[0]
    return f"{word} is {wanted.get(word, 'absent')} here, {stored.get(word, 'absent')} there"
