"""Runs one peer on PyTorch, in the peers' own environment. `evaluation.py` calls this.

Usage: evaluation_peers.py INPUT.npz OUTPUT.npz JOB SETTINGS_AS_JSON
"""

import json
import sys
import time

import numpy as np
import torch


def small_cnn(weights):
    """`swat_tf.networks.small_cnn` on even-sized images, from its Keras weights."""
    first, first_bias, second, second_bias, hidden, hidden_bias, last, last_bias = map(torch.tensor, weights)
    channels = second.shape[-1]
    # Keras flattens channels last, and PyTorch channels first.
    hidden = hidden.reshape(-1, channels, hidden.shape[1]).permute(1, 0, 2).reshape(hidden.shape)
    layers = []
    for kernel, bias in ((first, first_bias), (second, second_bias)):
        layer = torch.nn.Conv2d(kernel.shape[2], kernel.shape[3], 4, stride=2, padding=1)
        layer.load_state_dict({"weight": kernel.permute(3, 2, 0, 1), "bias": bias})
        layers += [layer, torch.nn.ReLU()]
    layers.append(torch.nn.Flatten())
    for kernel, bias in ((hidden, hidden_bias), (last, last_bias)):
        layer = torch.nn.Linear(*kernel.shape)
        layer.load_state_dict({"weight": kernel.T, "bias": bias})
        layers += [layer, torch.nn.ReLU()]
    return torch.nn.Sequential(*layers[:-1]).eval().requires_grad_(False)


def autoattack(norm, epsilon):
    from pyautoattack import AutoAttack

    def run(model, x, y):
        attack = AutoAttack(model, norm={"linf": "Linf", "l2": "L2"}[norm], eps=epsilon, seed=0)
        return [attack.run_standard_evaluation(x, y)[0]]

    return run


def with_foolbox(name, epsilons=None, **settings):
    import foolbox

    def run(model, x, y):
        attack = getattr(foolbox.attacks, name)(**settings)
        found = attack(foolbox.PyTorchModel(model, (0, 1), device="cpu"), x, y, epsilons=epsilons)[1]
        return found if epsilons else [found]

    return run


def main(source, destination, job, settings):
    stored = dict(np.load(source))
    x, y = (
        torch.tensor(stored.pop("x")).permute(0, 3, 1, 2).contiguous(),
        torch.tensor(stored.pop("y")).long(),
    )
    logits = stored.pop("logits")
    model = small_cnn(stored.values())
    np.testing.assert_allclose(model(x), logits, atol=1e-3)
    run = {"autoattack": autoattack, "foolbox": with_foolbox}[job](**json.loads(settings))
    torch.manual_seed(0)
    start = time.perf_counter()
    found = run(model, x, y)
    seconds = time.perf_counter() - start
    np.savez(
        destination,
        seconds=seconds,
        x=torch.stack(found).permute(0, 1, 3, 4, 2).numpy(),
        robust=torch.stack(
            [(model(each).argmax(1) == y) & (model(x).argmax(1) == y) for each in found]
        ).numpy(),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
