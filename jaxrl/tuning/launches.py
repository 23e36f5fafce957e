"""Compiles a program for a GPU that need not be present, and counts its kernel launches.

On a GPU a small kernel costs microseconds whatever it computes, so at small batches these counts
set the speed. They are not timings. Without a device, XLA cannot try out kernels for the matrix
products, so it may choose others on a real GPU. This needs only JAX and its CUDA plugin.
"""

import dataclasses
import importlib.metadata
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from jaxrl.errors import BadInput, unknown
from jaxrl.tuning.memory import program_bytes

# XLA's description of each device, from the maker's data sheet.
TARGETS = {
    "h100": """
        platform_name: "CUDA"
        device_description_str: "NVIDIA H100 80GB HBM3"
        runtime_version { major: 13 }
        dnn_version_info { major: 9 minor: 12 }
        gpu_device_info {
            name: "NVIDIA H100 80GB HBM3"
            cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
            core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
            device_memory_size: 84942979072  memory_bandwidth: 3352320000000
            l2_cache_size: 52428800  shared_memory_per_core: 233472
            shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
            registers_per_core_limit: 65536  registers_per_block_limit: 65536
            threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
            thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
            block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
            driver_version: "13.0.0"  runtime_version: "13.0.0"  dnn_version: "9.12.0"
            compile_time_toolkit_version: "13.0.0"
        }
    """,
}
# These only hold, start or await other operations.
_NO_WORK = re.compile("Async.*|CommandBuffer|Conditional|DynamicSliceFusion|Sequential|While")


@dataclasses.dataclass(frozen=True)
class Launches:
    """The counts for one call. A loop whose length is not compiled in counts as one iteration."""

    operations: int  # kernels and copies on the device
    host_launches: int  # CUDA graphs, and the operations outside any
    program_bytes: int
    compile_seconds: float


def absent_device(name: str) -> Any:
    """Returns a device that programs can be compiled for, but not run on."""
    if name not in TARGETS:
        raise unknown("device to compile for", name, TARGETS)
    if not importlib.metadata.entry_points(group="jax_plugins", name="xla_cuda13"):
        raise BadInput(
            f"Compiling for {name} needs JAX's CUDA plugin, though no GPU. "
            'Install it with pip install "jax[cuda13]".'
        )
    return topologies.get_topology_desc(
        name, "cuda", target_config=TARGETS[name], topology="1x1x1"
    ).devices[0]


def count_launches(
    program: Any, arguments: tuple[Any, ...], device: Any, options: Mapping[str, Any]
) -> Launches:
    """Compiles a jitted function for arguments of these shapes."""
    there = jax.sharding.SingleDeviceSharding(device)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), arguments
    )
    with tempfile.TemporaryDirectory() as dump:
        began = time.perf_counter()
        compiled = program.lower(*shapes).compile({**options, "xla_dump_to": dump})
        seconds = time.perf_counter() - began
        # If XLA has formed any CUDA graph, a second listing with a longer name shows them.
        listing = max(Path(dump).glob("*thunk_sequence*.txt"), key=lambda file: len(file.name))
        [names] = Path(dump).glob("*thunk_metadata.txt")
        counts = read_counts(listing.read_text(), names.read_text(), compiled.as_text())
    return Launches(*counts, program_bytes(compiled), seconds)


def read_counts(listing: str, names: str, hlo: str) -> tuple[int, int]:
    """Counts the operations and the host's launches, from XLA's dumps and the optimised HLO."""
    lengths = dict(re.findall(r'%(\S+) = .* while\(.*"known_trip_count":\{"n":"(\d+)"', hlo))
    passes = {
        int(number): int(lengths.get(name, 1))
        for name, number in re.findall(r'annotation: "(.*)"\s+thunk_id: (\d+)', names)
    }
    operations = launches = 0
    around: list[tuple[int, int, bool]] = [(-1, 1, False)]  # indent, repeats, within a graph
    for indent, number, kind in _listed(listing):
        around = [level for level in around if level[0] < indent]
        _, repeats, in_graph = around[-1]
        works, is_graph = not _NO_WORK.fullmatch(kind), kind == "CommandBuffer"
        operations += repeats * works
        launches += repeats * (not in_graph and (works or is_graph))
        inner = repeats * (passes.get(number, 1) if kind == "While" else 1)
        around.append((indent, inner, in_graph or is_graph))
    return operations, launches


def _listed(listing: str) -> Iterator[tuple[int, int, str]]:
    """Each entry's indent, number and kind. A loop of known length never runs its condition."""
    bodies = re.sub(r"(?ms)^ *condition:$.*?^ *body:$", "", listing)
    for indent, number, kind in re.findall(r"(?m)^( *)(\d+): k(\w+)", bodies):
        yield len(indent), int(number), kind
