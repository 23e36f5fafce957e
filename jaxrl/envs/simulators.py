"""Runs plain Python environments as a pool. Each suite's `Rules` say how to step one of them."""

import contextlib
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from jaxrl.envs.actions import Actions, flat_mask
from jaxrl.envs.foreign import (
    MASK_KEY,
    RENAMED_STATS,
    arranged,
    convert_space,
    first_values,
    split_mask,
)
from jaxrl.envs.global_random import GlobalStreams, callers_streams_kept
from jaxrl.envs.host import HostEnv, Outcome, Pool, finish_steps
from jaxrl.envs.workers import InProcess, Worker, kill_busy_workers
from jaxrl.errors import BadInput
from jaxrl.settings import opaque
from jaxrl.types import PyTree

Factory = Callable[..., Any]
LATE_MASK = "An action mask came only after the first step. Give one with every observation."
Made = TypeVar("Made")
_MAKING = 2**31  # above every seed, so that a constructor and an episode draw different numbers
_NUMBERS = (int, float, np.bool_, np.integer, np.floating)


class Rules:
    """How to reset and step one environment of a suite. Each `Outcome` has no batch axis."""

    figures: "InfoStats"

    def reset(self, env: Any, seed: int | None) -> Outcome:
        raise NotImplementedError

    def step(self, env: Any, action: np.ndarray) -> tuple[Outcome, bool]:
        """Returns the next time step, and whether it is the last of the episode."""
        raise NotImplementedError


class Observations:
    """Reads one agent's observations as arrays that match jaxrl's spaces."""

    def __init__(self, space: Any) -> None:
        self.spaces, self.mask_spaces = split_mask(convert_space(space))
        self.leaves = jax.tree.leaves(self.spaces)
        self.structure: Any = jax.tree.structure(self.spaces)
        self.firsts = first_values(space)

    def read(self, obs: Any) -> PyTree:
        given, arrays = self.structure.flatten_up_to(arranged(self.spaces, obs)), []
        for space, first, x in zip(self.leaves, self.firsts, given, strict=True):
            if np.size(x) != math.prod(space.shape):
                raise BadInput(
                    f"An observation has shape {np.shape(x)}, but its space has {space.shape}. "
                    "Make them agree; jaxrl.check_env lists all such problems."
                )
            x = x if isinstance(first, int) else np.reshape(x, space.shape) - first
            arrays.append(np.array(x, space.dtype).reshape(space.shape))
        return jax.tree.unflatten(self.structure, arrays)

    def blank(self) -> PyTree:
        return jax.tree.map(lambda space: np.zeros(space.shape, space.dtype), self.spaces)

    def mask(self, obs: Any, info: Mapping[str, Any]) -> Any:
        """Returns the action mask from the observation or from `info`, or None if there is none."""
        return obs[MASK_KEY] if self.mask_spaces is not None else info.get(MASK_KEY)


class InfoStats:
    """Reads the numbers in `info` as episode statistics.

    Compiled programs need the names in advance, so they are taken from examples. "success" is
    always included, since many environments report it only at the end of an episode.
    """

    def __init__(self, examples: Sequence[Mapping[Any, Any]]) -> None:
        found = {name for info in examples for name in self.numbers(info)}
        self.names = ("success", *sorted(found - {"success"}))
        self.noticed = set(self.names)

    def read(self, *infos: Mapping[Any, Any], last: bool) -> np.ndarray:
        """Returns each statistic's mean over the agents, or NaN if no agent has it.

        Only the last time step of an episode is reported.
        """
        found = [self.numbers(info) for info in infos] if last else []
        if late := {name for each in found for name in each} - self.noticed:
            self.noticed |= late
            warnings.warn(
                f"{', '.join(sorted(late))} of info is not reported, as it was missing from the "
                "first step. Put it into every step's info.",
                stacklevel=1,
            )
        columns = [[each[name] for each in found if name in each] for name in self.names]
        return np.array([sum(x) / len(x) if x else np.nan for x in columns], np.float32)

    @staticmethod
    def numbers(info: Mapping[Any, Any]) -> dict[str, float]:
        names = {"is_success": "success"} | RENAMED_STATS
        values = {k: x[()] if isinstance(x, np.ndarray) else x for k, x in info.items()}
        return {
            names.get(k, str(k)): float(x) for k, x in values.items() if isinstance(x, _NUMBERS)
        }


def some_action(actions: Actions, mask: Any) -> Any:
    """Returns the first action that a mask allows, in the environment's own form."""
    allowed = np.ones(sum(actions.sizes), bool) if mask is None else flat_mask(mask, np)
    parts = np.split(allowed, np.cumsum(actions.sizes, dtype=int))[:-1]
    choices = np.array([part.argmax() for part in parts], int)
    return actions.assemble(choices, np.zeros(len(actions.bounds[0]), np.float32), np)


class Share:
    """A part of a pool's environments. They step in turn, and reset on the step after an ending."""

    def __init__(self, env: "PythonEnv") -> None:
        self.env, self.rules = env, env.rules
        self.envs: list[Any] = []
        self.cannot_draw = 'Make it with render_mode="rgb_array".'
        weakref.finalize(self, _close, self.envs)

    @callers_streams_kept()
    def start(self, seeds: list[int], draws: bool) -> Outcome:
        """Makes any environments that are missing, and begins an episode in each."""
        for seed in seeds[len(self.envs) :]:
            with GlobalStreams(seed + _MAKING):
                self.envs.append(self._make(draws))
        if len({id(each.unwrapped) for each in self.envs}) < len(seeds):
            raise BadInput(
                "The factory returns one environment again and again. Make a new one on each call."
            )
        self.streams, self.ended = list(map(GlobalStreams, seeds)), [False] * len(seeds)
        rows = []
        for env, streams, seed in zip(self.envs, self.streams, seeds, strict=True):
            with streams:
                rows.append(self.rules.reset(env, seed))
        return _joined(np.array, rows)

    @callers_streams_kept()
    def step(self, actions: np.ndarray) -> Outcome:
        rows = []
        for index, (env, action) in enumerate(zip(self.envs, actions, strict=True)):
            with self.streams[index]:
                if self.ended[index]:
                    row, self.ended[index] = self.rules.reset(env, None), False
                else:
                    row, self.ended[index] = self.rules.step(env, action)
            rows.append(row)
        return _joined(np.array, rows)

    def end(self, ended: np.ndarray) -> None:
        """Marks the environments that reset on the next step."""
        self.ended = ended.tolist()

    def render(self) -> np.ndarray:
        from gymnasium.error import DependencyNotInstalled

        env = self.envs[0]
        problem = f"{type(env.unwrapped).__name__} cannot be drawn."
        if getattr(env, "render_mode", None) != "rgb_array":
            raise BadInput(f"{problem} {self.cannot_draw}")
        try:
            return np.asarray(env.render(), np.uint8)
        except (DependencyNotInstalled, ImportError) as error:
            raise BadInput(f"{problem} {error}") from None

    def close(self) -> None:
        _close(self.envs)

    def _make(self, draws: bool) -> Any:
        if draws and self.env.drawing_factory is not None:
            try:
                return self.env.drawing_factory()
            except Exception as error:  # the error matters only if a picture is asked for
                self.cannot_draw = f"{type(error).__name__}: {error}"
        return self.env.factory()


class PythonPool(Pool):
    """A pool with one `Share` in each worker process, or a single one in this process."""

    def __init__(self, env: "PythonEnv", seeds: list[int]) -> None:
        self.env, self.seeds, self.thread = env, seeds, threading.current_thread()
        parts = np.array_split(seeds, min(max(env.workers, 1), len(seeds)))
        self.cuts, self.tells_success = np.cumsum([len(part) for part in parts])[:-1], False
        self.shares: list[Any] = []
        self.is_suspended = False
        for other in _own_pools():
            if other.is_retired and (other.env, len(other.seeds)) == (env, len(seeds)):
                self.shares, other.shares = other.shares, []
                break
        self.latest = with_room(self._start)
        super().__init__(self.latest)
        _POOLS.add(self)

    def step(self, actions: np.ndarray) -> Outcome:
        if self.is_suspended:
            outcome = self._resume()
        else:
            rows = self._call("step", [(part,) for part in np.split(actions, self.cuts)])
            outcome = _joined(np.concatenate, rows) if len(rows) > 1 else rows[0]
        success = outcome.info["figures"][:, 0]
        self.tells_success = self.tells_success or not np.isnan(success).all()
        if self.tells_success:  # an episode that reports nothing then counts as a failure
            success[np.isnan(success)] = 0
        self.latest = outcome
        return outcome

    def render(self) -> np.ndarray:
        return self._call("render", [()])[0]

    def close(self) -> None:
        self.is_suspended = False
        while self.shares:
            self.shares.pop().close()

    def suspend(self) -> None:
        """Closes the environments until the next step, which truncates the running episodes."""
        self.close()
        self.is_suspended = True

    def _start(self) -> Outcome:
        parts = np.split(np.array(self.seeds), self.cuts)
        try:
            if not self.shares:
                self.shares = [(Worker if self.env.workers else InProcess)() for _ in parts]
                self._call("hold", [(Share, self.env)] * len(parts))
            # Rendering support slows some tasks, so only a pool of one, as used for videos, has it.
            rows = self._call("start", [(part.tolist(), len(self.seeds) == 1) for part in parts])
        except BaseException:
            self.close()
            raise
        return _joined(np.concatenate, rows)

    def _resume(self) -> Outcome:
        """Reopens the environments of a suspended pool, and returns their next time step.

        An environment whose episode had ended gives the first step of a new one. The others repeat
        their latest observation as the last step of a truncated episode.
        """
        self.seeds = (
            np.random.default_rng(self.seeds).integers(_MAKING, size=len(self.seeds)).tolist()
        )
        fresh, old = with_room(self._start), self.latest
        self.is_suspended = False
        going = ~(old.truncated | (old.terminated if old.terminated.ndim == 1 else False))
        self._call("end", [(part,) for part in np.split(going, self.cuts)])
        cut = fresh._replace(obs=old.obs, truncated=going, info=old.info)
        return jax.tree.map(lambda x, y: np.where(going, x.T, y.T).T, cut, fresh)

    def _call(self, method: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        shares = self.shares[: len(arguments)]
        if not shares:
            raise BadInput("These environments have been closed. Start again with jaxrl.init.")
        try:
            for share, given in zip(shares, arguments, strict=True):
                share.send(method, *given)
            return [share.receive() for share in shares]
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                kill_busy_workers()
            # The other workers' answers would arrive out of order.
            if isinstance(shares[0], Worker):
                with contextlib.suppress(Exception):
                    self.close()
            raise


_POOLS: weakref.WeakSet[PythonPool] = weakref.WeakSet()


def with_room(make: Callable[[], Made]) -> Made:
    """Calls `make` to open a simulator. If that fails, suspends the other pools and tries again.

    Some simulators allow only one or a few open copies, and the failure is the only sign of that.
    """
    try:
        return make()
    except Exception as error:
        is_ours = isinstance(error, BadInput) and error.__cause__ is None
        if is_ours or not _own_pools():
            raise
    finish_steps()
    for pool in _own_pools():
        pool.suspend()
    return make()


def _own_pools() -> list[PythonPool]:
    """Returns the open pools, except those that another thread opened and may be stepping."""
    return [pool for pool in _POOLS if pool.shares and pool.thread is threading.current_thread()]


class PythonEnv(HostEnv):
    """A host environment whose pool holds copies that are made by a factory."""

    factory: Factory = opaque()
    rules: Rules = opaque()
    drawing_factory: Factory | None = opaque(None)  # makes one that can be drawn
    workers: int = opaque(0)

    @property
    def eval_episodes(self) -> int:
        return 32

    @property
    def blank_stats(self) -> dict[str, np.ndarray]:
        return dict.fromkeys(self.rules.figures.names, np.zeros((), np.float32))

    @property
    def is_scarce(self) -> bool:
        return True

    def open(self, seeds: list[int]) -> Pool:
        return PythonPool(self, seeds)

    def observe(self, outcome: Outcome) -> tuple[Outcome, dict[str, Array]]:
        names = self.rules.figures.names
        return outcome, dict(zip(names, outcome.info["figures"].T, strict=True))


def _joined(join: Callable[..., np.ndarray], rows: list[Outcome]) -> Outcome:
    return jax.tree.map(lambda *each: join(each), *rows)


def _close(envs: list[Any]) -> None:
    while envs:
        envs.pop().close()
