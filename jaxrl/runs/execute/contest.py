"""`jaxrl bench --tune`: times each way of running a program, once it has shown the same result."""

import dataclasses
import statistics
from typing import Any

import jax
import numpy as np

from jaxrl.learning.fit import weights_of
from jaxrl.runs.config.layers import Config, Run
from jaxrl.runs.config.machine import devices_for
from jaxrl.runs.config.plan import Placement, list_runs
from jaxrl.runs.execute.benchmark import Stopwatch
from jaxrl.training.collectors import collector_for
from jaxrl.training.trainer import iterations_for
from jaxrl.tuning.choice import PLAIN, using, variants

# How far a candidate's first update may be from the plain form's, as a share of its length.
TOLERANCE = {"float32": 0.05, "bfloat16": 0.25}
MARGIN = 1.03  # a smaller lead over the default is taken for noise


@dataclasses.dataclass
class Candidate:
    settings: dict[str, Any]  # tuning, devices and precision
    watch: Stopwatch | None = None
    error: float = np.nan
    speeds: list[float] = dataclasses.field(default_factory=list)
    verdict: str = ""  # why it is out; empty while it is in

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds) if self.speeds else 0.0


def hold_contest(
    config: Config, placement: Placement, steps: int | None, repeats: int
) -> tuple[list[Candidate], Candidate]:
    """All candidates, the default first, and the winner."""
    runs = placement.runs
    field = [Candidate(settings) for settings in _candidates(config, placement)]
    references: dict[int, np.ndarray] = {}
    for candidate in field:
        # Each device shuffles its own rows, so only equal numbers of devices are comparable.
        if (devices := candidate.settings["devices"]) not in references:
            with using(PLAIN):
                references[devices] = _first_update(Stopwatch(runs, devices))
        _qualify(candidate, config, runs, references[devices])
    running = [(each, each.watch) for each in field if each.watch and not each.verdict]
    if not running:
        raise RuntimeError(f"No candidate qualified. The default {field[0].verdict}")
    run = runs[0]
    iterations = iterations_for(run.agent, run.env, steps) if steps else running[0][1].calibrate()
    for _ in range(repeats):  # in turn, so that a slow spell of the machine hits all alike
        for candidate, watch in running:
            valid, seconds = watch.run(iterations)
            candidate.speeds.append(valid / seconds)
    first, fastest = running[0][0], max(field, key=lambda each: each.speed)
    return field, fastest if fastest.speed > MARGIN * first.speed else first


def _candidates(config: Config, placement: Placement) -> list[dict[str, Any]]:
    """Each tuning on each number of devices worth trying, and the default one in bfloat16."""
    runs, counts = placement.runs, [placement.devices]
    if config.run.devices is None and collector_for(runs[0].env).free_devices(None):
        limits = (config.updated(devices=n, auto_devices=True) for n in (1, jax.device_count()))
        counts += [devices_for(limit, runs) for limit in limits]
    names = [name for name in variants() if name != "plain"]
    found = [{"tuning": name, "devices": n} for n in dict.fromkeys(counts) for name in names]
    if config.values.get("precision") == "float32" and "precision" not in config.given:
        found.append(found[0] | {"precision": "bfloat16"})
    return found


def _qualify(candidate: Candidate, config: Config, runs: list[Run], reference: np.ndarray) -> None:
    settings = candidate.settings
    if "precision" in settings:
        runs = list_runs(config.with_values(settings))[: len(runs)]
    try:
        with using(variants()[settings["tuning"]]):
            candidate.watch = Stopwatch(runs, settings["devices"])
        update = _first_update(candidate.watch)
    except jax.errors.JaxRuntimeError as error:  # an option that this XLA or driver refuses
        candidate.verdict = f"failed: {str(error).splitlines()[0][:100]}"
        return
    candidate.error = float(np.linalg.norm(update - reference) / (np.linalg.norm(reference) or 1))
    precision = settings.get("precision", config.values.get("precision", "float32"))
    if not candidate.error <= TOLERANCE[precision]:
        candidate.verdict = "disagrees with the plain form"


def _first_update(watch: Stopwatch) -> np.ndarray:
    """How one iteration moves the weights."""
    watch.run(1)
    before, after = (weights_of(state.agent.shared) for state in (watch.start, watch.state()))
    return np.concatenate(
        [np.ravel(np.float64(new) - old) for new, old in zip(after, before, strict=True)]
    )
