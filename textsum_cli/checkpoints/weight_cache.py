"""The cache entry with a Transformer's packed weights."""

from typing import cast

import torch

from textsum_cli.checkpoints.array_cache import CacheEntry, hash_source_code
from textsum_cli.checkpoints.array_file import ArrayGroup
from textsum_cli.kernels.cpu.arrays import ArrayState
from textsum_cli.kernels.reference import Linear
from textsum_cli.models.transformer.packed_weights import PackedWeights

MIN_PARAMETER_COUNT = 2 * 10**7  # a smaller model is packed in about the time of a lookup
_TENSOR_TYPES = {str(dtype): dtype for dtype in vars(torch).values() if type(dtype) is torch.dtype}
_SOURCE_HASH = hash_source_code(
    "checkpoints/**/*.py", "models/**/*.py", "kernels/**/*.py", "data/vocab/*.py"
)


def _find_layer_classes(base: type[ArrayState] = ArrayState) -> dict[str, type[ArrayState]]:
    classes = {f"{base.__module__}.{base.__qualname__}": base}
    for subclass in base.__subclasses__():
        classes |= _find_layer_classes(subclass)
    return classes


class WeightCache:
    def __init__(self, description: str) -> None:
        """`description` identifies the model, the precision and the processor."""
        self._entry = CacheEntry(f"weights {description}", _SOURCE_HASH)

    def load_weights(self) -> PackedWeights | None:
        if (groups := self._entry.load_groups()) is None:
            return None
        weights, layer_classes = PackedWeights({}, {}), _find_layer_classes()
        for name, (type_name, arrays) in groups.items():
            if dtype := _TENSOR_TYPES.get(type_name):
                weights.tensors[name] = torch.from_numpy(arrays["data"]).view(dtype)
            elif layer_class := layer_classes.get(type_name):
                weights.layers[name] = cast(Linear, layer_class.from_arrays(arrays))
        return weights

    def save_weights(self, weights: PackedWeights) -> None:
        """Store the tensors, and those layers that are an `ArrayState`."""
        groups = {}
        for name, tensor in weights.tensors.items():
            data = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
            groups[name] = ArrayGroup(str(tensor.dtype), {"data": data.numpy()})
        type_names = {layer_class: name for name, layer_class in _find_layer_classes().items()}
        for name, layer in weights.layers.items():
            if isinstance(layer, ArrayState):
                groups[name] = ArrayGroup(type_names[type(layer)], layer.to_arrays())
        self._entry.save_groups(groups, "the packed weights")
