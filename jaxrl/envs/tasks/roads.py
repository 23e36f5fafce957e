"""The maps of Traffic Junction, and every route through them. Cells are (row, column)."""

import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

Layout = Literal["easy", "medium", "hard"]
Cell = tuple[int, int]
Lanes = dict[Cell, Cell]  # each lane's entry and heading, in the order in which cars are added

_SOUTH, _NORTH, _EAST, _WEST = (1, 0), (-1, 0), (0, 1), (0, -1)
# The side of the grid, the lanes, and at how many junctions a car may turn.
_LAYOUTS: dict[str, tuple[int, Lanes, int]] = {
    "easy": (7, {(0, 3): _SOUTH, (3, 0): _EAST}, 0),
    "medium": (14, {(0, 6): _SOUTH, (13, 7): _NORTH, (7, 0): _EAST, (6, 13): _WEST}, 2),
    "hard": (
        18,
        {(0, 4): _SOUTH, (0, 12): _SOUTH, (5, 0): _EAST, (13, 0): _EAST}
        | {(17, 5): _NORTH, (17, 13): _NORTH, (4, 17): _WEST, (12, 17): _WEST},
        2,
    ),
}


class Roads(NamedTuple):
    ids: np.ndarray  # [side, side]; each road cell's number, and `off_road` elsewhere
    off_road: int
    entries: int
    routes: np.ndarray  # [routes, longest, 2]; grouped by entry, and padded with their last cell
    lengths: np.ndarray  # [routes]


@functools.cache
def roads(layout: Layout) -> Roads:
    side, lanes, turns = _LAYOUTS[layout]
    routes = [r for lane in lanes.items() for r in _drive(side, lanes, [lane[0]], lane[1], turns)]
    lengths = np.array([len(route) for route in routes])
    padded = np.array([route + route[-1:] * (lengths.max() - len(route)) for route in routes])

    off_road = side * len(lanes)
    ids, count = np.full((side, side), off_road), 0
    for axis in (0, 1):
        lines = sorted(entry[axis] for entry, heading in lanes.items() if heading[axis] == 0)
        for road in np.split(np.array(lines), np.flatnonzero(np.diff(lines) > 1) + 1):
            cells = (road, slice(None)) if axis == 0 else (slice(None), road)
            ids[cells] = count + np.arange(side * len(road)).reshape(ids[cells].shape)
            count += side * len(road)
    return Roads(ids, off_road, len(lanes), padded, lengths)


def _drive(
    side: int,
    lanes: Lanes,
    route: list[Cell],
    heading: Cell,
    turns: int,
    wanted: Cell | None = None,
) -> Iterator[list[Cell]]:
    """Yields every way to finish `route`. At a junction, the order is straight, right, left."""
    here = _headings(lanes, route[-1])
    if wanted in here:
        heading, wanted = wanted, None
    ahead = route[-1][0] + heading[0], route[-1][1] + heading[1]
    if not all(0 <= x < side for x in ahead):
        yield route
    elif turns and len(here) == 1 and len(_headings(lanes, ahead)) > 1:
        for choice in (heading, (heading[1], -heading[0]), (-heading[1], heading[0])):
            yield from _drive(side, lanes, [*route, ahead], heading, turns - 1, choice)
    else:
        yield from _drive(side, lanes, [*route, ahead], heading, turns, wanted)


def _headings(lanes: Lanes, cell: Cell) -> list[Cell]:
    """The headings of the lanes that run through a cell."""
    return [way for entry, way in lanes.items() if entry[abs(way[0])] == cell[abs(way[0])]]
