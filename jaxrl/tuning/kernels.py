"""Counts the operations that a compiled program launches in its two hot loops.

On an accelerator each one costs microseconds whatever its size, so at small batches these counts
set the speed.
"""

import re

_LOOPS = {"environment_step": "rollout", "optimiser_step": "fit"}  # by their `jax.named_scope`
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "while", "call"}
_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_OPERATION = re.compile(r"[\])}] ([a-z][\w-]*)\(")
_NESTED = re.compile(r" (?:while|call)\(.*(?:body|to_apply)=%([\w.-]+)")


def count_kernels(hlo: str) -> dict[str, int | None]:
    """Counts kernels in optimised HLO text. A one-step loop is compiled away, and gives None."""
    computations = dict(_COMPUTATION.findall(hlo))

    def count(name: str) -> int:
        lines = computations[name].splitlines()
        operations = [found[1] for line in lines if (found := _OPERATION.search(line))]
        nested = _NESTED.findall(computations[name])
        return sum(operation not in _FREE for operation in operations) + sum(map(count, nested))

    def bodies(scope: str) -> list[str]:
        return re.findall(rf' while\(.*body=%([\w.-]+).*op_name="[^"]*\b{scope}\)*/while"', hlo)

    return {loop: max(map(count, bodies(scope)), default=None) for loop, scope in _LOOPS.items()}
