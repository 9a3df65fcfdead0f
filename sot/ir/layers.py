"""Calls that stand for a whole layer, and so count as more than one operation."""

_WHOLE_LAYERS = frozenset(
    """lstm gru rnn_tanh rnn_relu _cudnn_rnn _transformer_encoder_layer_fwd
    _native_multi_head_attention""".split()
)
_OPERATIONS_IN_A_LAYER = 16


def operations_in(name: str | None) -> int:
    """What a call of the torch function or ATen operator with this name counts as."""
    return _OPERATIONS_IN_A_LAYER if name in _WHOLE_LAYERS else 1
