"""The far end of `peer.Peer`: answers one request a line, in the peers' own environment."""

import json
import pkgutil
import sys

import numpy as np
import torch
from torch_copy import TorchCopy, as_torch


def answer(request):
    with np.load(request["file"]) as stored:
        arrays = dict(stored)
    of_model = {key.removeprefix("model."): arrays.pop(key) for key in list(arrays) if "." in key}
    arguments = request["plain"] | arrays
    if "layers" in request:
        model = arguments["model"] = TorchCopy(request["layers"], of_model, request["channels_last"]).eval()
        logits = model(as_torch(arrays["x"][:16])).detach()
        np.testing.assert_allclose(logits, of_model["logits"], atol=1e-3, rtol=1e-3)
    torch.manual_seed(0)
    result = pkgutil.resolve_name(request["function"])(**arguments)
    arrays = {name: value for name, value in result.items() if isinstance(value, np.ndarray)}
    np.savez(request["file"], **arrays)
    return {name: value for name, value in result.items() if name not in arrays}


if __name__ == "__main__":
    threads, our_packages = sys.argv[1:]
    torch.set_num_threads(int(threads))
    sys.path.append(our_packages)  # A peer that runs on Keras gets the same TensorFlow as we do.
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), file=replies, flush=True)
