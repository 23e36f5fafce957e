"""What a study may try for a setting, and Optuna's proposals for the next trials."""

import itertools
import math
import typing
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxrl.errors import BadInput
from jaxrl.settings import Setting

Proposal = dict[str, Any]  # by setting: a number of its range, or the index of a choice


class Search(NamedTuple):
    """A list of choices, or the two ends of a range."""

    extremes: list[Any]
    is_range: bool = False
    log: bool = False

    def value(self, proposed: Any) -> Any:
        return proposed if self.is_range else self.extremes[proposed]


def read_search(setting: Setting, given: Any) -> Search:
    name = setting.name
    if isinstance(given, list) and given:
        return Search([setting.parse(choice) for choice in given])
    is_number = {int, float} & {setting.kind, *typing.get_args(setting.kind)}
    is_range = isinstance(given, dict) and given.keys() - {"log"} == {"low", "high"}
    if not is_range or not is_number or typing.get_origin(setting.kind) is tuple:
        raise BadInput(
            f"search.{name} must be a list of choices or, for a number, a range such as "
            "{ low = 1e-4, high = 1e-2, log = true }."
        )
    low, high = setting.parse(given["low"]), setting.parse(given["high"])
    log = Setting(f"search.{name}.log", bool).parse(given.get("log", False))
    if low is None or high is None or not (0 if log else -math.inf) < low < high:
        raise BadInput(f"search.{name} needs low below high, and with log = true, low above 0.")
    return Search([low, high], True, log)


def grid(searches: Mapping[str, Search], most: int) -> list[Proposal] | None:
    """Every combination, if all searches are lists and there are at most so many."""
    counts = [math.inf if each.is_range else len(each.extremes) for each in searches.values()]
    if math.prod(counts) > most:
        return None
    rows = itertools.product(*(range(len(each.extremes)) for each in searches.values()))
    return [dict(zip(searches, row, strict=True)) for row in rows if row]


def propose(
    searches: Mapping[str, Search], done: Sequence[tuple[Proposal, float]], count: int
) -> list[Proposal]:
    """The next trials, given the scores so far. The first are random, and equal for all methods."""
    import optuna

    kinds, spaces = optuna.distributions, dict[str, Any]()
    for name, (extremes, is_range, log) in searches.items():
        if not is_range:
            spaces[name] = kinds.CategoricalDistribution(range(len(extremes)))
        else:
            kind = kinds.IntDistribution if type(extremes[0]) is int else kinds.FloatDistribution
            spaces[name] = kind(extremes[0], extremes[1], log=log)
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with warnings.catch_warnings(
            category=optuna.exceptions.ExperimentalWarning, action="ignore"
        ):
            # The "constant liar" keeps the trials of one batch apart.
            sampler = optuna.samplers.TPESampler(
                seed=len(done), n_startup_trials=8, constant_liar=True
            )
        study = optuna.create_study(direction="maximize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)
    for proposal, score in done:
        study.add_trial(optuna.create_trial(params=proposal, distributions=spaces, value=score))
    return [study.ask(spaces).params for _ in range(count)]
