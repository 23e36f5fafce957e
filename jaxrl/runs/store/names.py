"""Names for stored layers and optimiser states that stay the same when the code changes."""

import collections
import itertools
import math
import re
from collections.abc import Iterable, Mapping

Path = tuple[str, ...]
Shape = tuple[int, ...]

_AUTOMATIC = re.compile(r"(_?[A-Z]\w*)_(\d+)")  # flax's name for a submodule: its class, numbered
_NUMBERED = re.compile(r"(dense|conv|norm|embedding|layer|block)\d+")
_UNTRAINED = (("module_state",), ("scales",))  # entries of `params` that no optimiser sees
_NESTING = ("inner_state", "inner_states")  # how optax's wrappers hold what they wrap
# An optax transformation is recognised by the fields of its state.
_STATES = {"count_mu_nu": "adam", "nu": "rms", "trace": "momentum", "count": "schedule"}


def weight_names(shapes: Mapping[Path, Shape]) -> dict[Path, str]:
    """Names each unnamed layer by its arrays instead of its class, so Linear_1 becomes dense1."""
    contents: dict[Path, dict[Path, Shape]] = collections.defaultdict(dict)
    for path, shape in shapes.items():
        for end in range(1, len(path)):
            if _AUTOMATIC.fullmatch(path[end - 1]):
                contents[path[:end]][path[end:]] = shape
    kinds = {layer: _kind(arrays) for layer, arrays in contents.items()}
    classes = collections.defaultdict(set)
    for layer, kind in kinds.items():
        classes[layer[:-1], kind].add(layer[-1].rpartition("_")[0])

    def word(layer: Path) -> str:
        # flax numbers each class separately, so the numbers of two similar classes would collide.
        if layer in kinds and len(classes[layer[:-1], kinds[layer]]) == 1:
            return kinds[layer] + layer[-1].rpartition("_")[2]
        return layer[-1]

    names = {
        path: "/".join(word(path[: n + 1]) for n in range(len(path)) if path[n] != "params")
        for path in shapes
    }
    uses = collections.Counter(names.values())
    return {path: name if uses[name] == 1 else "/".join(path) for path, name in names.items()}


def _kind(arrays: Mapping[Path, Shape]) -> str:
    own = {path[0]: shape for path, shape in arrays.items() if len(path) == 1}
    if "kernel" in own:
        return "dense" if len(own["kernel"]) <= 2 else "conv"
    if "scale" in own or "var" in own:
        return "norm"
    return "embedding" if "embedding" in own else "layer" if own else "block"


def mirrored(
    path: Path, shape: Shape, weights: Mapping[Path, Shape]
) -> tuple[Path, dict[Path, Shape]] | None:
    """Finds the parameters that an array of an optimiser's state corresponds to, if any.

    The array may correspond to one parameter, in a tree with the same structure as the parameters,
    or join several parameters in one vector. The result is the part of its path before that tree,
    and each parameter with the shape of its share.
    """
    size = math.prod(shape)
    for cut in range(len(path) + 1):
        slot, below = path[:cut], path[cut:]
        if below in weights and (below or (shape and shape == weights[below])):
            return slot, {below: weights[below] if math.prod(weights[below]) == size else shape}
        if len(shape) == 1 and len(below) <= 1:
            group = {w: each for w, each in weights.items() if w[: len(below)] == below}
            trained = {w: each for w, each in group.items() if w[:1] not in _UNTRAINED}
            for joined in (trained, group):
                if sum(map(math.prod, joined.values())) == size:
                    return slot, joined
    return None


def state_names(slots: Iterable[Path]) -> dict[Path, str]:
    """Names the transformations of one optimiser, such as "policy/adam", whatever their order.

    A slot is the path of one field of a transformation's state. The result is keyed by that path
    without the field.
    """
    fields: dict[Path, set[str]] = collections.defaultdict(set)
    for slot in slots:
        fields[slot[:-1]].update(slot[-1:])
    names, uses = {}, collections.Counter[str]()
    for state, own in fields.items():
        labels = [word for word in state if not word.isdecimal() and word not in _NESTING]
        kind = "_".join(sorted(own))
        name = "/".join([*labels, _STATES.get(kind, kind)])
        uses[name] += 1
        names[state] = name if uses[name] == 1 else f"{name}#{uses[name]}"
    return names


def layer_of(name: str) -> str:
    return name.rpartition("/")[0]


def layers(shapes: Mapping[str, Shape]) -> dict[str, dict[str, Shape]]:
    """Groups stored names by layer, which is everything before their last component."""
    found: dict[str, dict[str, Shape]] = collections.defaultdict(dict)
    for name, shape in shapes.items():
        layer, _, word = name.rpartition("/")
        found[layer][word] = shape
    return dict(found)


def former_names(wanted: Mapping[str, Shape], stored: Mapping[str, Shape]) -> dict[str, str]:
    """Returns the stored name of each array whose layer has since been renamed or moved.

    A layer is recognised by the arrays that it holds. If several layers match, the one with the
    most similar path is taken. If any layer remains ambiguous, the result is empty.
    """
    new, old = layers(wanted), layers(stored)
    if new.keys() <= old.keys():
        return {}
    changed = new.keys() ^ old.keys()
    # Giving one layer a name changes the automatic numbers of its siblings.
    parents = {layer_of(layer) for layer in changed}
    changed |= {
        layer
        for layer in new.keys() & old.keys()
        if layer_of(layer) in parents and _NUMBERED.fullmatch(layer.rpartition("/")[2])
    }
    pairs = {}
    for layer in sorted(changed & new.keys()):
        alike = [other for other in changed & old.keys() if old[other] == new[layer]]
        ranked = sorted((_likeness(layer, other), other) for other in alike)
        if not ranked or (len(ranked) > 1 and ranked[-1][0] == ranked[-2][0]):
            return {}
        pairs[layer] = ranked[-1][1]
    if len(set(pairs.values())) < len(pairs):
        return {}
    moved = {layer: other for layer, other in pairs.items() if layer != other}
    return {f"{a}/{word}": f"{b}/{word}" for a, b in moved.items() for word in new[a]}


def _likeness(one: str, other: str) -> tuple[int, int]:
    """Returns how many components two names share at their start, and how many at their end."""

    def shared(step: int) -> int:
        pairs = zip(one.split("/")[::step], other.split("/")[::step], strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

    return shared(1), shared(-1)
