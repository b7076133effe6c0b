"""The peers' attacks, on PyTorch. `peer.Peer` calls these in the peers' own environment."""

import time

import foolbox
import torch
from pyautoattack import AutoAttack
from torch_copy import as_numpy, as_torch


class Noisy(torch.nn.Module):
    def __init__(self, model, deviation):
        super().__init__()
        self.model, self.deviation = model, deviation

    def forward(self, x):
        return self.model(x + self.deviation * torch.randn_like(x))


def autoattack(model, x, y, norm, epsilon, noise=0.0):
    """With `noise`, the model adds that much to its input, and meets the version for random models."""
    model, version = (Noisy(model, noise), "rand") if noise else (model, "standard")
    attack = AutoAttack(model, norm={"linf": "Linf", "l2": "L2"}[norm], eps=epsilon, seed=0, version=version)
    return _timed(lambda x, y: [attack.run_standard_evaluation(x, y)[0]], model, x, y)


def with_foolbox(model, x, y, name, epsilons=None, **settings):
    attack = getattr(foolbox.attacks, name)(**settings)
    wrapped = foolbox.PyTorchModel(model, (0, 1), device="cpu")
    return _timed(lambda x, y: attack(wrapped, x, y, epsilons=epsilons or [None])[1], model, x, y)


def _timed(attack, model, x, y):
    """`attack` returns a batch for each epsilon. Gives the last batch, and who withstood each."""
    model.requires_grad_(False)
    x, y = as_torch(x), torch.from_numpy(y).long()
    start = time.perf_counter()
    found = attack(x, y)
    seconds = time.perf_counter() - start
    robust = torch.stack([(model(each).argmax(1) == y) & (model(x).argmax(1) == y) for each in found])
    return {"seconds": seconds, "x": as_numpy(found[-1]), "robust": robust.numpy()}
