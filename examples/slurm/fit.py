"""An ordinary Lightning script. It knows of Slurm, and nothing of gpuyard."""

import os

import lightning
import torch


class Line(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.layer(batch), batch.sum(1, keepdim=True))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    nodes, devices = int(os.environ["SLURM_NNODES"]), int(os.environ["SLURM_NTASKS_PER_NODE"])
    trainer = lightning.Trainer(num_nodes=nodes, devices=devices, strategy="ddp", max_epochs=2)
    model = Line()
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(256, 8), batch_size=16))
    where = f"rank {trainer.global_rank} of {trainer.world_size} on {os.environ['SLURMD_NODENAME']}"
    print(f"{where}: weights {model.layer.weight.sum():.6f}", flush=True)
    # gloo's threads can abort the process while Python shuts down, so leave without that.
    trainer.strategy.barrier()
    os._exit(0)
