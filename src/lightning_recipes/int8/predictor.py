"""An int8 classifier, ready to use."""

from dataclasses import replace

from torch import Tensor, nn

from lightning_recipes.classification.predictor import Classifier
from lightning_recipes.core.predictor import OnnxForm
from lightning_recipes.int8.layers import Range, Stored, rounds_activations

# A runtime also rounds biases and the terms of a sum, and one step of difference in a layer spreads to the next.
_INT8_TOLERANCE = 0.25


def with_integers(form: OnnxForm, network: nn.Module) -> OnnxForm:
    """Returns the form of a predictor whose network is a stored one."""
    from lightning_recipes.int8.qdq import write_integers  # ONNX is slow to import.

    rounds = rounds_activations(network)
    metadata = form.metadata | {"weights": "int8", "activations": "int8" if rounds else "float"}
    return replace(
        form, metadata=metadata, finish=write_integers, tolerance=_INT8_TOLERANCE if rounds else form.tolerance
    )


class Int8Classifier(Classifier):
    """Each convolution and linear layer of `network` holds its `integers` and their `scale`."""

    def onnx_form(self) -> OnnxForm:
        return with_integers(super().onnx_form(), self.network)

    def plain_weights(self) -> dict[str, Tensor]:
        """Returns the rounded weights as floats, without scales and ranges."""
        weights = super().plain_weights()
        for name, layer in self.network.named_modules():
            if isinstance(layer, Range):
                del weights[f"{name}.limit"]
            elif isinstance(layer, Stored):
                del weights[f"{name}.integers"], weights[f"{name}.scale"]
                weights[f"{name}.weight"] = layer.weight
        return weights
