"""A collector plays a batch of environments for the loop. It never sees a loss.

`collector_for(env)` gives the one that suits an environment, and callers do not ask which it is.
`Collector` documents each member.

    To                  Call                        DeviceCollector         HostCollector
    make a window       start, collect              one scan, with resets   a scan that calls a pool
    step a batch        reset, step                 vmap                    the pool
    trace shapes        likeness                    the environment         a stand-in
    save a state        saved                       all of it               all but the actors
    go on from it       resumed; open, live, close  as it is                with new episodes
    run a program       surfacing                   as it is                raises the pool's errors
    run a chunk         repeat                      to its end              up to a fault
    explain a fault     last_good, last_window      plays it again          has kept both
    evaluate            jit, precompiled, loop      compiled                a loop in Python
    play many episodes  in_rounds                   all at once             num_envs at a time
    lay runs out        max_runs, free_devices,     any number on any       one run, and one device
                        choose_devices              devices                 for each process

Another way to make a window is a subclass with its own `collect`. What it carries between updates
belongs in the actors, which `start` makes, `saved` may leave out and `live` puts back.
"""

from jaxrl.training.collectors.base import Collector
from jaxrl.training.collectors.device import DeviceCollector
from jaxrl.training.collectors.host import HostCollector
from jaxrl.types import Env


def collector_for(env: Env) -> Collector:
    """A new collector. It costs nothing until it is used, and `env` may be traced."""
    return HostCollector(env) if env.on_host else DeviceCollector(env)
