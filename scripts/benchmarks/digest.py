"""The digest of SmolLM2-135M in bf16 on one thread, beside Megatron's method and beside only reading the bytes."""

import hashlib

import torch

import distgroups as dg
from scripts.benchmarks.measuring import extra_megabytes, race, smol


def compare(model):
    catalog, tensors = dg.Catalog.of(model), [param.detach() for param in model.parameters()]
    times = race(
        {
            "digest": lambda: dg.digest(catalog, model),
            "SHA-1 of an fp32 copy": lambda: [hashlib.sha1(t.cpu().float().numpy()).digest() for t in tensors],
            "reading (an int64 sum)": lambda: [t.view(-1).view(torch.int64).sum() for t in tensors],
        },
        9,
    )
    for name, taken in times.items():
        speed = sum(tensor.nbytes for tensor in tensors) / taken / 1e9
        print(
            f"{tensors[0].device.type}, {name}: {speed:.2f} GB/s; the digest is {taken / times['digest']:.2f}x as fast"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    model = smol(torch.bfloat16)
    catalog = dg.Catalog.of(model)
    print(f"scratch memory: {extra_megabytes(lambda: dg.digest(catalog, model)):.0f} MB")
    compare(model)
    if torch.cuda.is_available():
        compare(model.cuda())
