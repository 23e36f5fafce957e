"""Renders JaxMARL's games, each of which has a different kind of viewer."""

from typing import Any

import numpy as np
from jaxmarl import environments
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from jaxrl.errors import BadInput
from jaxrl.types import PyTree


def picture(env: Any, state: PyTree) -> np.ndarray:
    if isinstance(env, environments.Overcooked):
        from jaxmarl.viz.overcooked_visualizer import OvercookedVisualizer

        margin = env.agent_view_size - 2
        grid = np.asarray(state.maze_map[margin:-margin, margin:-margin])
        agents = {"agent_dir_idx": state.agent_dir_idx, "agent_inv": state.agent_inv}
        return OvercookedVisualizer._render_grid(grid, **agents)
    if isinstance(env, environments.OvercookedV2):
        from jaxmarl.viz.overcooked_v2_visualizer import OvercookedV2Visualizer

        return OvercookedV2Visualizer()._render_state(state, env.agent_view_size)
    if isinstance(env, environments.SimpleMPE):
        return _discs(state.p_pos, env.rad, np.array(env.colour) / 255, (-2, 2), (-2, 2))
    if hasattr(env, "num_allies"):
        units: Any = getattr(state, "state", state)
        health = np.clip(units.unit_health / env.unit_type_health[units.unit_types], 0, 1)
        ally = np.arange(len(health)) < env.num_allies
        colours = np.stack([~ally, 0 * health, ally, (health > 0) * (0.2 + 0.8 * health)], -1)
        radii, sides = env.unit_type_radiuses[units.unit_types], (env.map_width, env.map_height)
        return _discs(units.unit_positions, radii, colours, (0, sides[0]), (0, sides[1]))
    if isinstance(env, environments.CoinGame):
        return np.asarray(env.render(state))
    raise BadInput(f"jaxrl has no picture of JaxMARL's {type(env).__name__}, so it has no video.")


def _discs(places: Any, radii: Any, colours: Any, width: Any, height: Any) -> np.ndarray:
    """Draws discs, much like the viewers of MPE and SMAX, which need pyplot and a whole episode."""
    canvas = FigureCanvasAgg(Figure((4, 4)))
    axes = canvas.figure.add_axes((0, 0, 1, 1), xlim=width, ylim=height, xticks=[], yticks=[])
    for place, radius, colour in zip(np.asarray(places), radii, colours, strict=True):
        axes.add_patch(Circle(place, float(radius), color=tuple(map(float, colour))))
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())
