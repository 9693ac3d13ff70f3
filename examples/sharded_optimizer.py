"""Data-parallel training in which each rank keeps the optimizer's state for only its share of the parameters.

torchrun --nproc-per-node 2 examples/sharded_optimizer.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import hilo


class ShardedAdam:
    """Reduce-scatters each gradient, updates this rank's shard, and all-gathers the new parameters."""

    def __init__(self, parameters, lr):
        self.parameters, self.count = list(parameters), dist.get_world_size()
        self.shards = [self.shares(p.detach())[dist.get_rank()].clone() for p in self.parameters]
        self.optimizer = torch.optim.Adam(self.shards, lr)

    def shares(self, x):
        return list(F.pad(x.flatten(), (0, -x.numel() % self.count)).chunk(self.count))

    @torch.no_grad()
    def step(self):
        for parameter, shard in zip(self.parameters, self.shards):
            shard.grad = torch.empty_like(shard)
            dist.reduce_scatter(shard.grad, self.shares(parameter.grad / self.count))
            parameter.grad = None
        self.optimizer.step()
        for parameter, shard in zip(self.parameters, self.shards):
            shares = [torch.empty_like(shard) for _ in range(self.count)]
            dist.all_gather(shares, shard)
            parameter.copy_(torch.cat(shares)[: parameter.numel()].view_as(parameter))


def main():
    dist.init_process_group("gloo")
    device = hilo.device()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1)).to(device)
    optimizer = ShardedAdam(model.parameters(), 1e-2)
    torch.manual_seed(1 + dist.get_rank())
    for step in range(101):
        x = torch.randn(64, 16).to(device)
        with hilo.step():
            loss = F.mse_loss(model(x), x.sin().sum(1, keepdim=True))
            loss.backward()
            optimizer.step()
        if step % 20 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
