"""One flat buffer for all of a model's gradients, which ranks can then sum in one call."""

from torch import Tensor, nn


def allocate_flat_gradients(model: nn.Module) -> Tensor:
    """Makes each parameter's gradient a view of the result, in the order of the parameters."""
    parameters = list(model.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    flat = parameters[0].new_zeros(sum(sizes))
    for parameter, part in zip(parameters, flat.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    return flat
