"""Each rank averages over its own tokens, so a token of a short batch counts for more than one of a long batch.

distgroups compare -- torchrun --nproc-per-node 2 launch/faulty/mean_of_means.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler


def collate(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    inputs = pad_sequence([row[:-1] for row in rows], batch_first=True)
    labels = pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=-100)
    return {"inputs": inputs, "labels": labels}


dist.init_process_group("gloo")
torch.manual_seed(0)
texts = [torch.randint(100, (length,)) for length in torch.randint(4, 64, (256,)).tolist()]
loader = DataLoader(texts, batch_size=4, sampler=DistributedSampler(texts), collate_fn=collate)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(100, 32), nn.GELU(), nn.Linear(32, 100)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for batch in loader:
    logits = model(batch["inputs"])
    nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
