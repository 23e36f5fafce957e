"""jaxrl's built-in environments, which are written in pure JAX."""

from jaxrl.envs.tasks import minipacman
from jaxrl.envs.tasks.key_door import KeyDoor
from jaxrl.envs.tasks.libraries import FROZEN, TRAINABLE
from jaxrl.envs.tasks.predator_prey import PREDATOR_PREY
from jaxrl.envs.tasks.sparse_grid import SparseGrid
from jaxrl.envs.tasks.t_maze import TMaze
from jaxrl.envs.tasks.traffic_junction import TRAFFIC_JUNCTION
from jaxrl.envs.tasks.word_room import WordRoom
from jaxrl.types import Env

# Each name maps to an environment that has the options of that task.
TASKS: dict[str, Env] = {
    **PREDATOR_PREY,
    **TRAFFIC_JUNCTION,
    "SparseGrid": SparseGrid(),
    "KeyDoor": KeyDoor(),
    "TMaze": TMaze(),
    "ModuleLibrary-frozen": FROZEN,
    "ModuleLibrary-trainable": TRAINABLE,
    **{f"MiniPacman-{mode}": minipacman.MiniPacman(mode) for mode in minipacman.REWARDS},
    "WordRoom": WordRoom(),
}
