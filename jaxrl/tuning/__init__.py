"""Speed optimisations, which change how a result is computed but not the result itself.

Each optimisation stands beside its plain form, which is the straightforward implementation and
defines the correct result. `choice` says which optimisations each kind of hardware gets. No code
outside this package checks which hardware it runs on.
"""

from jaxrl.tuning.choice import plain

__all__ = ["plain"]
