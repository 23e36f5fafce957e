"""`jaxrl export`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jaxrl.cli import DONE, flags
from jaxrl.cli.report import describe
from jaxrl.runs import export
from jaxrl.runs.display import warn
from jaxrl.runs.folder import Folder
from jaxrl.runs.loading import trained_runs


@dataclasses.dataclass(kw_only=True)
class Export(flags.Stored):
    """Write the policy, with its normaliser and memory, as one jax.export file."""

    out: str
    """The file to write."""
    greedy: bool = False
    """Take the most likely action instead of sampling."""
    best: bool = False
    """Use the best checkpoint instead of the latest."""
    run: int = 0
    """Which run of several."""


def main(arguments: Sequence[str]) -> int:
    options = flags.parse(Export, "export", arguments)
    folder = Folder(options.folder)
    config = folder.read_config(options.agent, options.env)
    [(run, state)] = trained_runs(folder, config, options.run, options.best, warn)
    exported = export(run.agent, state, options.out, greedy=options.greedy)
    which = f"seed {run.seed} {describe(run.overrides)}".strip()
    print(f"Wrote {options.out} from run {run.number} ({which}) at {int(state.env_steps):,} steps.")
    print("With only jax and flatbuffers installed:")
    print("\n".join(f"  {line}" for line in _example(exported, options.out)))
    return DONE


def _example(exported: jax.export.Exported, path: str) -> list[str]:
    """Code that runs as it stands, and so shows each input's shape and type."""
    (obs, memory, first, _), others = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    keywords = "".join(f", {name}={name}" for name in others)
    return [
        "import jax, numpy as np",
        f"policy = jax.export.deserialize(bytearray(open({path!r}, 'rb').read()))",
        "batch = 1",
        f"obs = {_arrays(obs, 'zeros')}",
        f"memory = {_arrays(memory, 'zeros')}  # pass the result back in",
        f"first = {_arrays(first, 'ones')}  # true on an episode's first observation",
        "seed = np.uint32(0)  # a new one for each step",
        *(f"{name} = {_arrays(x, 'ones')}" for name, x in others.items()),
        f"action, memory = policy.call(obs, memory, first, seed{keywords})",
    ]


class _Code(str):
    """Text that a container shows without quotes."""

    __repr__ = str.__str__


def _arrays(shapes: Any, fill: str) -> str:
    return repr(jax.tree.map(lambda x: _Code(f"np.{fill}({x.shape}, '{x.dtype}')"), shapes))
