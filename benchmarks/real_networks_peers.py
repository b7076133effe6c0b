"""The peer of `real_networks.py`, which runs in its own environment."""

import time

import torch
from torch.nn.functional import cross_entropy
from torch_copy import as_numpy, as_torch


def pgd(model, x, y, epsilon, steps, batch_size):
    """PGD with BatchNorm folded away, no gradient for the weights, and no forward pass to spare."""
    model = model.fold_batch_norms().requires_grad_(False)
    layout = torch.channels_last if model.channels_last else torch.contiguous_format
    x, y, found = as_torch(x).contiguous(memory_format=layout), torch.from_numpy(y).long(), []
    start = time.perf_counter()
    for clean, labels in zip(x.split(batch_size), y.split(batch_size), strict=True):
        lower, upper = (clean - epsilon).clamp_(min=0), (clean + epsilon).clamp_(max=1)
        point = torch.empty_like(clean).uniform_(-epsilon, epsilon).add_(clean).clamp_(lower, upper)
        for _ in range(steps):
            loss = cross_entropy(model(point.requires_grad_()), labels, reduction="sum")
            (gradient,) = torch.autograd.grad(loss, point)
            point = point.detach().add_(gradient.sign_(), alpha=2.5 * epsilon / steps).clamp_(lower, upper)
        with torch.no_grad():
            model(point)  # An evaluation has to ask whether the attack worked.
        found.append(point)
    return {"seconds": time.perf_counter() - start, "x": as_numpy(torch.cat(found))}
