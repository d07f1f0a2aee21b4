"""The digest of SmolLM2-135M and of a 1 GB Llama in bf16 on one thread, beside Megatron's method and only reading."""

import hashlib
from unittest import mock

import torch

import distgroups as dg
from distgroups.sharding.checksum import find_not_finite, kernel, scan
from distgroups.sharding.pieces import Piece
from scripts.benchmarks.measuring import extra_megabytes, race, smol
from tests.support import models

READING = "reading (an int64 sum)"


def digest_without_kernel(catalog, model):
    with mock.patch.object(kernel, "LIBRARY", None):
        return dg.digest(catalog, model, version=2)


def digests(model):
    catalog = dg.Catalog.of(model)
    return {
        "digest, version 2": lambda: dg.digest(catalog, model, version=2),
        "digest, version 2 without the kernel": lambda: digest_without_kernel(catalog, model),
        "digest, version 1": lambda: dg.digest(catalog, model, version=1),
    }


def compare(model):
    tensors = [param.detach() for param in model.parameters()]
    contestants = {
        **digests(model),
        "checksums with the search for NaN and inf": lambda: scan(map(Piece.whole, tensors)),
        "the search alone": lambda: find_not_finite(tensors),
        "SHA-1 of an fp32 copy": lambda: [hashlib.sha1(t.cpu().float().numpy()).digest() for t in tensors],
        READING: lambda: [t.view(-1).view(torch.int64).sum() for t in tensors],
    }
    times = race(contestants, 9)
    gigabytes = sum(tensor.nbytes for tensor in tensors) / 1e9
    for name, taken in times.items():
        print(
            f"{tensors[0].device.type}, {name}: {gigabytes / taken:.2f} GB/s, {times[READING] / taken:.2f} of reading"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"the C kernel is built: {kernel.LIBRARY is not None}")
    model = smol(torch.bfloat16)
    for name, work in digests(model).items():
        print(f"{name}: {extra_megabytes(work):.0f} MB of scratch memory")
    compare(model)
    print("a Llama of 1 GB:")
    sizes = {"vocab_size": 32000, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 30}
    compare(models.llama(**sizes, num_attention_heads=8).bfloat16())
    if torch.cuda.is_available():
        compare(model.cuda())
