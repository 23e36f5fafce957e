"""How things are computed, never what: each speed trick beside its plain form.

The plain forms are the specification. `choice` says which tricks each kind of hardware gets, and
nothing outside this package asks what hardware it is on.
"""

from jaxrl.tuning.choice import plain

__all__ = ["plain"]
