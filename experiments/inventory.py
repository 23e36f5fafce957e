"""A shop's stock-keeping, in its own units: items and dollars.

Random orders return about -33,000 in an episode, and ordering up to 1,000 items about 135,000.
"""

import collections

import gymnasium
import numpy as np

DAYS, LEAD_TIME = 90, 3
WAREHOUSE, LARGEST_ORDER, LARGEST_DEMAND = 5000, 500, 1000
WEEK, SPREAD = (160, 160, 180, 200, 260, 320, 120), 50  # the demand's means and deviation
PRICE, COST, HOLDING, LOST_SALE = 20, 12, 0.5, 4


class Inventory(gymnasium.Env):
    """The observation is the stock, the orders under way, the last demand and the weekday."""

    action_space = gymnasium.spaces.Box(0, LARGEST_ORDER, (1,), np.float32)
    observation_space = gymnasium.spaces.Box(
        0, np.float32([WAREHOUSE, *[LARGEST_ORDER] * LEAD_TIME, LARGEST_DEMAND, len(WEEK) - 1])
    )

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.under_way = collections.deque([0.0] * LEAD_TIME)
        self.day, self.stock = 0, self.np_random.uniform(200, 2000)
        return self._observation(demand=200), {}

    def step(self, action: np.ndarray) -> tuple:
        ordered = action.item()
        self.under_way.append(ordered)
        available = min(self.stock + self.under_way.popleft(), WAREHOUSE)
        wanted = self.np_random.normal(WEEK[self.day % len(WEEK)], SPREAD)
        demand = min(max(wanted, 0), LARGEST_DEMAND)
        sales = min(demand, available)
        self.day, self.stock = self.day + 1, available - sales
        costs = COST * ordered + HOLDING * self.stock + LOST_SALE * (demand - sales)
        return self._observation(demand), PRICE * sales - costs, False, self.day == DAYS, {}

    def _observation(self, demand: float) -> np.ndarray:
        return np.float32([self.stock, *self.under_way, demand, self.day % len(WEEK)])
