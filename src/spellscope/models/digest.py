"""A digest of a loaded model's weights."""

import hashlib

import torch
from torch import Tensor, nn

_CHUNK = 2**18


@torch.no_grad()
def weights_digest(network: nn.Module) -> str:
    """The same for the same values, whatever files, devices or dtype they are held in.

    Every value counts. Each chunk's bits are summed with fixed odd factors, modulo 2**64, which
    is exact on any device and spares copying the weights from a GPU.
    """
    noise = bytearray(hashlib.shake_128(b"spellscope").digest(8 * _CHUNK))
    factors = torch.frombuffer(noise, dtype=torch.int64) | 1
    digest = hashlib.sha256()
    for name, tensor in sorted(network.state_dict().items()):
        if isinstance(tensor, Tensor):
            factors = factors.to(tensor.device)
            sums = [
                (chunk.float().view(torch.int32) * factors[: len(chunk)]).sum()
                for chunk in tensor.flatten().split(_CHUNK)
            ]
            digest.update(repr((name, list(tensor.shape), torch.stack(sums).tolist())).encode())
    return digest.hexdigest()[:16]
