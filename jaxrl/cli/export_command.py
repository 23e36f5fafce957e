"""`jaxrl export`."""

import dataclasses
from collections.abc import Sequence

import jax

from jaxrl.cli import DONE, flags
from jaxrl.runs import export
from jaxrl.runs.display import warn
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
    [(run, state)] = trained_runs(
        options.folder, options.run, options.best, options.env, None, warn
    )
    exported = export(run.agent, state, options.out, greedy=options.greedy)
    shapes = [aval.str_short() for aval in exported.in_avals]
    (obs, memory, first, seed), others = jax.tree.unflatten(exported.in_tree, shapes)
    inputs = {"obs": obs, "memory": memory, "first": first, "seed": seed, **others}
    print(f"Wrote {options.out}. With only jax and flatbuffers installed:")
    print(f"  policy = jax.export.deserialize(bytearray(open({options.out!r}, 'rb').read()))")
    keywords = "".join(f", {name}={name}" for name in others)
    print(f"  action, memory = policy.call(obs, memory, first, seed{keywords})")
    print("\n".join(f"  # {name}: {shape}" for name, shape in inputs.items()))
    return DONE
