"""The `jaxrl export` command."""

import dataclasses
from collections.abc import Sequence

from jaxrl.cli import DONE, flags
from jaxrl.cli.report import describe
from jaxrl.errors import warn
from jaxrl.runs import export
from jaxrl.runs.deploy.instructions import instructions_path
from jaxrl.runs.store.folder import Folder
from jaxrl.runs.store.loading import trained_runs


@dataclasses.dataclass(kw_only=True)
class Export(flags.Stored):
    """Export the policy, with its scaling and recurrent state, as one file for JAX or ONNX."""

    out: str
    """The file to write. A name that ends in .onnx gives an ONNX model, which acts greedily."""
    greedy: bool = False
    """Take the most likely action instead of sampling."""
    best: bool = False
    """Use the best checkpoint instead of the latest."""
    run: int = 0
    """The number of the run to export, if the folder holds several."""
    apply_wrappers: bool = False
    """Stack frames and repeat actions inside the file, as in training. This is the default."""
    no_apply_wrappers: bool = False
    """Leave frame stacking and action repeat to the code that calls the policy."""


def main(arguments: Sequence[str]) -> int:
    options = flags.parse(Export, "export", arguments)
    folder = Folder(options.folder)
    config = folder.read_config(options.agent, options.env)
    [(run, state)] = trained_runs(folder, config, options.run, options.best, warn)
    export(
        run.agent,
        state,
        options.out,
        greedy=options.greedy,
        env=run.env,
        apply_wrappers=options.apply_wrappers or not options.no_apply_wrappers,
    )
    which = f"seed {run.seed} {describe(run.overrides)}".strip()
    print(f"Wrote {options.out} from run {run.number} ({which}) at {int(state.env_steps):,} steps.")
    print(f"Keep {instructions_path(options.out)} with it, which says:\n")
    print(instructions_path(options.out).read_text("utf-8"), end="")
    return DONE
