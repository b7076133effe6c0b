"""The peers of `training.py`, which run in their own environment. Each trains for one epoch with Adam."""

import time

import numpy as np
import torch
from torch.nn.functional import cross_entropy, normalize
from torch_copy import as_numpy, as_torch


def _adam(model):
    return torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-7, fused=True)


def _fgsm(x, loss, epsilon):
    (gradient,) = torch.autograd.grad(loss, x, retain_graph=True)
    return x.detach().add(gradient.sign_(), alpha=epsilon).clamp_(0, 1)


def by_hand(model, x, y, x_test, y_test, epsilon, batch_size):
    """`swat-paper`. One clean forward pass serves the attack and the loss, and no gradient goes unused."""
    layout = torch.channels_last if model.channels_last else torch.contiguous_format
    x, y = as_torch(x).contiguous(memory_format=layout), torch.from_numpy(y).long()
    weights, optimizer, losses = list(model.train().parameters()), _adam(model), []
    start = time.perf_counter()
    for inputs, labels in zip(x.split(batch_size), y.split(batch_size), strict=True):
        inputs = inputs.detach().requires_grad_()
        clean = model(inputs)
        clean_loss = cross_entropy(clean, labels)
        adversarial = model(_fgsm(inputs, clean_loss, epsilon))
        directions = normalize(torch.randn(10, clean.shape[1]))
        first, second = (directions @ torch.stack([clean, adversarial]).mT).sort().values
        loss = clean_loss + cross_entropy(adversarial, labels) + 0.5 * (first - second).square().mean()
        optimizer.zero_grad()
        loss.backward(inputs=weights)
        optimizer.step()
        losses.append(loss.detach())
    result = {"seconds": time.perf_counter() - start, "loss": torch.stack(losses).mean().item()}
    if len(y_test):
        inputs, labels = as_torch(x_test).requires_grad_(), torch.from_numpy(y_test).long()
        clean = model.eval()(inputs)
        attacked = model(_fgsm(inputs, cross_entropy(clean, labels), epsilon))
        result |= {"clean": as_numpy(clean), "attacked": as_numpy(attacked)}
    return result


def art_on_torch(model, x, x_test, **arguments):
    from art.estimators.classification import PyTorchClassifier

    x, x_test = as_torch(x).numpy(), as_torch(x_test).numpy()
    loss = torch.nn.CrossEntropyLoss()
    classifier = PyTorchClassifier(model, loss, x.shape[1:], 10, _adam(model), clip_values=(0, 1))
    return _art(classifier, classifier.predict, x=x, x_test=x_test, **arguments)


def art_on_keras(path, own_step, **arguments):
    """Through `KerasClassifier`, or through `TensorFlowV2Classifier` with a step that we compile for it."""
    import keras
    import tensorflow as tf
    from art.estimators.classification import KerasClassifier, TensorFlowV2Classifier

    model = keras.saving.load_model(path)
    model.compile("adam", keras.losses.CategoricalCrossentropy(from_logits=True))
    model.optimizer.build(model.trainable_variables)
    step = tf.function(lambda x, y: model.train_step((x, y)))
    if own_step:
        options = {"loss_object": model.loss, "train_step": lambda _, x, y: step(x, y)}
        classifier = TensorFlowV2Classifier(model, 10, model.input_shape[1:], clip_values=(0, 1), **options)
    else:
        classifier = KerasClassifier(model, use_logits=True, clip_values=(0, 1))
    # Tracing isn't timed, so take one step and undo it.
    variables = [*model.variables, *model.optimizer.variables]
    initial, size = [variable.numpy() for variable in variables], arguments["batch_size"]
    classifier.fit(arguments["x"][:size], np.eye(10, dtype="float32")[arguments["y"][:size]], size, 1)
    for variable, value in zip(variables, initial, strict=True):
        variable.assign(value)
    # `KerasClassifier.predict` fails on Keras 3.
    return _art(classifier, lambda x: model(x).numpy(), **arguments)


def _art(classifier, predict, x, y, x_test, y_test, epsilon, batch_size):
    """By default ART attacks half of each batch and trains on one copy of it: half the work of our step."""
    from art.attacks.evasion import FastGradientMethod
    from art.defences.trainer import AdversarialTrainer

    np.random.seed(0)
    attack = FastGradientMethod(classifier, eps=epsilon, batch_size=batch_size)
    y, y_test = (np.eye(10, dtype="float32")[labels] for labels in (y, y_test))
    start = time.perf_counter()
    AdversarialTrainer(classifier, attack).fit(x, y, batch_size=batch_size, nb_epochs=1)
    return {
        "seconds": time.perf_counter() - start,
        "clean": predict(x_test),
        "attacked": predict(attack.generate(x_test, y_test)),
    }


def pgd_training(model, x, y, epsilon, epochs, learning_rate, warmup, batch_size, seed):
    """PGD-7 with Adam on a warmed-up cosine. Epsilon rises over the fraction `warmup` of the run."""
    torch.manual_seed(seed)
    layout = torch.channels_last if model.channels_last else torch.contiguous_format
    x, y = as_torch(x).contiguous(memory_format=layout), torch.from_numpy(y).long()
    weights, optimizer = list(model.train().parameters()), _adam(model)
    steps, start = epochs * -(-len(y) // batch_size), time.perf_counter()
    batches = (rows for _ in range(epochs) for rows in torch.randperm(len(y)).split(batch_size))
    for step, rows in enumerate(batches, 1):
        done, clean, labels = step / steps, x[rows], y[rows]
        cosine = (1 + np.cos(np.pi * (done - 0.1) / 0.9)) / 2
        optimizer.param_groups[0]["lr"] = learning_rate * (done / 0.1 if done < 0.1 else cosine)
        budget = epsilon * min(done / warmup, 1)
        lower, upper = (clean - budget).clamp_(min=0), (clean + budget).clamp_(max=1)
        attacked = torch.empty_like(clean).uniform_(-budget, budget).add_(clean).clamp_(0, 1)
        model.requires_grad_(False)
        for _ in range(7):
            (gradient,) = torch.autograd.grad(
                cross_entropy(model(attacked.requires_grad_()), labels), attacked
            )
            attacked = attacked.detach().add_(gradient.sign_(), alpha=budget / 4).clamp_(lower, upper)
        model.requires_grad_(True)
        optimizer.zero_grad()
        cross_entropy(model(attacked), labels).backward()
        optimizer.step()
    seconds = time.perf_counter() - start
    # In Keras's order of axes, and with the logits that a Keras model must give with these weights.
    found = {f"weight_{place}": _as_keras(weight.detach()) for place, weight in enumerate(weights)}
    return {"seconds": seconds, "logits": as_numpy(model(x[:16])), **found}


def _as_keras(weight):
    return (weight.permute(2, 3, 1, 0) if weight.ndim == 4 else weight.t()).contiguous().numpy()
