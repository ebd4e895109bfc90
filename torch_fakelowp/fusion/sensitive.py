"""Which layers keep eight bits in a four-bit model.

In SmolLM2-135M, a weight of a value projection adds about ten times the KL of an average one,
and a weight of a key projection or of the last block over twice. They are also few.
"""

from ..conversion.calibration.stages import stages_of

_VALUES = frozenset("v_proj value v_lin v wv to_v".split())
_KEYS = frozenset("k_proj key k_lin k wk to_k".split())
# Of all the weights. The model's layers then grow by at most this share.
_MOST_SHARE = 0.1


def sensitive_layers(sizes: dict[str, int]) -> dict[str, str]:
    """Takes each layer's number of weights, and gives the chosen layers' reasons."""
    blocks = [stage for stage in stages_of(list(sizes)) if stage.layers != (stage.name,)]
    last_names = {name: name.rpartition(".")[2] for name in sizes}
    candidates = {
        "attention's values": [name for name in sizes if last_names[name] in _VALUES],
        "the last block's layers": list(blocks[-1].layers) if blocks else [],
        "attention's keys": [name for name in sizes if last_names[name] in _KEYS],
    }
    chosen: dict[str, str] = {}
    for what, names in candidates.items():
        if sum(sizes[name] for name in {*chosen, *names}) <= _MOST_SHARE * sum(sizes.values()):
            chosen = dict.fromkeys(names, f"{what} would lose most from 4 bits") | chosen
    return chosen
