"""A small PyTorch training run, for one process or many. It uses the CPU where there is no GPU.

python train.py
torchrun train.py
"""

import argparse
import os
import sys

import torch
from torch import distributed, nn
from tqdm import tqdm

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=3000)
steps = parser.parse_args().steps

cuda = torch.cuda.is_available()
device = torch.device(f"cuda:{os.getenv('LOCAL_RANK', '0')}" if cuda else "cpu")
model: nn.Module = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
rank, processes = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
if processes > 1:
    distributed.init_process_group("nccl" if cuda else "gloo")
    model = nn.parallel.DistributedDataParallel(model)

torch.manual_seed(rank)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
progress = tqdm(range(steps), disable=rank > 0)
for _ in progress:
    points = torch.rand(256, 2, device=device) * 2 - 1
    loss = nn.functional.mse_loss(model(points), points.prod(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    progress.set_postfix(loss=f"{loss.item():.5f}", refresh=False)

weights = sum(parameter.sum().item() for parameter in model.parameters())
print(f"rank {rank} of {processes}: loss {loss.item():.5f}, weights {weights:.5f}\n", end="")
if processes > 1:
    distributed.barrier()
    distributed.destroy_process_group()
    # gloo's threads can abort the process while Python shuts down, so leave without that.
    sys.stdout.flush()
    os._exit(0)
