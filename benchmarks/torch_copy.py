"""A Keras network as plain PyTorch modules with the same weights, for the peers' environment."""

import torch
from torch import nn


def as_torch(x):
    """A NumPy batch as a tensor, with the channels of images first."""
    x = torch.from_numpy(x)
    return x.permute(0, 3, 1, 2).contiguous() if x.ndim == 4 else x


def as_numpy(x):
    """The reverse of `as_torch`."""
    return (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).detach().numpy()


class TorchCopy(nn.Module):
    """Covers the layers of `small_cnn`, `mlp` and the residual networks.

    It runs what one would write by hand: padding is part of the convolution, ReLU works in place, and
    flattening copies nothing in either memory format.
    """

    def __init__(self, layers, weights, channels_last):
        super().__init__()
        self.channels_last = channels_last
        self.parts, self.steps = nn.ModuleList(), []
        by_name = {layer["name"]: layer for layer in layers}
        for layer in layers[1:]:
            if layer["kind"] == "ZeroPadding2D":
                continue
            prefix = f"{layer['name']}."
            own = {
                k.removeprefix(prefix): torch.tensor(v) for k, v in weights.items() if k.startswith(prefix)
            }
            source = by_name[layer["inputs"][0]]
            self.parts.append(self._module(layer, own, source, by_name))
            inputs = source["inputs"] if source["kind"] == "ZeroPadding2D" else layer["inputs"]
            self.steps.append((layer["name"], inputs))
        self.input_name = layers[0]["name"]
        self.last_reader = {source: name for name, inputs in self.steps for source in inputs}
        if channels_last:
            self.to(memory_format=torch.channels_last)

    def forward(self, x):
        values = {self.input_name: x}
        for part, (name, inputs) in zip(self.parts, self.steps, strict=True):
            x = values[name] = part(*(values[source] for source in inputs))
            for source in inputs:
                if self.last_reader[source] == name:
                    del values[source]
        return x

    def fold_batch_norms(self):
        """For inference: each BatchNorm becomes part of the convolution before it."""
        places = {name: place for place, (name, _) in enumerate(self.steps)}
        for place, (_, inputs) in enumerate(self.steps):
            if isinstance(norm := self.parts[place], nn.BatchNorm2d):
                before = places[inputs[0]]
                self.parts[before] = nn.utils.fuse_conv_bn_eval(self.parts[before], norm)
                self.parts[place] = nn.Identity()
        return self.to(memory_format=torch.channels_last) if self.channels_last else self

    def _module(self, layer, weights, source, by_name):
        match layer["kind"]:
            case "Conv2D":
                module = _convolution(layer, weights, source)
            case "Dense":
                kernel = weights["kernel"]
                if source["kind"] == "Flatten" and not self.channels_last:
                    channels = by_name[source["inputs"][0]]["output_shape"][-1]
                    kernel = kernel.reshape(-1, channels, kernel.shape[1]).transpose(0, 1).flatten(0, 1)
                module = nn.Linear(*kernel.shape)
                module.load_state_dict({"weight": kernel.T, "bias": weights["bias"]})
            case "BatchNormalization":
                module = nn.BatchNorm2d(len(weights["gamma"]), layer["epsilon"], 1 - layer["momentum"])
                names = ("gamma", "beta", "moving_mean", "moving_variance")
                for tensor, name in zip(module.state_dict().values(), names, strict=False):
                    tensor.copy_(weights[name])
            case "Flatten":
                module = _Apply(lambda x: x.movedim(1, -1).flatten(1)) if self.channels_last else nn.Flatten()
            case "GlobalAveragePooling2D":
                module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
            case "MaxPooling2D":
                # After a ReLU, padding with zeros and PyTorch's padding give the same maximum.
                module = nn.MaxPool2d(layer["pool_size"], layer["strides"], _margin(source))
            case "Add":
                module = _Apply(torch.add)
            case "Activation":
                module = nn.Identity()
            case other:
                raise ValueError(f"There is no PyTorch copy of the layer {other}.")
        match layer.get("activation", "linear"):
            case "linear":
                return module
            case "relu":
                return nn.Sequential(module, nn.ReLU(inplace=True))
            case other:
                raise ValueError(f"There is no PyTorch copy of the activation {other}.")


def _convolution(layer, weights, source):
    size, _, inputs, outputs = weights["kernel"].shape
    padding = (size - 1) // 2 if layer["padding"] == "same" else _margin(source)
    module = nn.Conv2d(inputs, outputs, size, layer["strides"][0], padding, bias="bias" in weights)
    module.load_state_dict({"weight": weights.pop("kernel").permute(3, 2, 0, 1), **weights})
    return module


def _margin(source):
    return source["padding"][0][0] if source["kind"] == "ZeroPadding2D" else 0


class _Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function
