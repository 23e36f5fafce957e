"""ViZDoom's MyWayHome as pixels, for curiosity with no reward. It needs `pip install vizdoom`."""

import os
from typing import Any

import gymnasium
import numpy as np
import vizdoom
from PIL import Image

SIDE, REPEAT, CELL = 42, 4, 32  # the paper's frames; a cell is as wide as the player, in map units
_MOVES = ("TURN_LEFT", "TURN_RIGHT", "MOVE_FORWARD")


class Maze(gymnasium.Env):
    """Pays 1 for each cell that is new in the episode, so a return is the ground covered.

    That is the measure, not the task: train with `curiosity_reward_weight=0`. The actions are the
    paper's: left, right, forward and nothing. `info` has the share of steps spent turning.
    """

    observation_space = gymnasium.spaces.Box(0, 255, (SIDE, SIDE, 1), np.uint8)
    action_space = gymnasium.spaces.Discrete(len(_MOVES) + 1)

    def __init__(self) -> None:
        self.game = game = vizdoom.DoomGame()
        game.load_config(f"{vizdoom.scenarios_path}/my_way_home.cfg")
        game.set_available_buttons([getattr(vizdoom.Button, name) for name in _MOVES])
        game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
        game.set_screen_format(vizdoom.ScreenFormat.GRAY8)
        game.set_window_visible(False)
        game.set_doom_config_path(os.devnull)
        self.visited: set[tuple[float, float]] = set()
        self.turns = self.steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.game.set_seed(int(self.np_random.integers(2**31)))
        if not self.game.is_running():
            self.game.init()
        self.game.new_episode()
        self.visited, self.turns, self.steps = {self._cell()}, 0, 0
        return self._look(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.game.make_action([action == index for index in range(len(_MOVES))], REPEAT)
        self.turns += int(action < _MOVES.index("MOVE_FORWARD"))
        self.steps += 1
        info = {"turning": self.turns / self.steps}
        if self.game.is_episode_finished():  # the game shows no final frame
            return self.frame, 0.0, False, True, info
        is_new = (cell := self._cell()) not in self.visited
        self.visited.add(cell)
        return self._look(), float(is_new), False, False, info

    def close(self) -> None:
        self.game.close()

    def _cell(self) -> tuple[float, float]:
        place = vizdoom.GameVariable.POSITION_X, vizdoom.GameVariable.POSITION_Y
        x, y = (self.game.get_game_variable(name) // CELL for name in place)
        return x, y

    def _look(self) -> np.ndarray:
        screen = Image.fromarray(self.game.get_state().screen_buffer)
        self.frame = np.asarray(screen.resize((SIDE, SIDE), Image.Resampling.BOX))[..., None]
        return self.frame
