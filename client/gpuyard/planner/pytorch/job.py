"""Set a rank up: build the model, fit the plan to the GPUs that are there, and train."""

from typing import Any

import torch
from torch import distributed as dist

from gpuyard.planner import fitting, graph
from gpuyard.planner.errors import PlanError
from gpuyard.planner.graph import Graph
from gpuyard.planner.pytorch import batches, factory, module_list, profile
from gpuyard.planner.pytorch.loop import Loop, Run
from gpuyard.planner.pytorch.meter import size_of
from gpuyard.planner.pytorch.world import World
from gpuyard.planner.training import Training


def train(document: dict[str, Any], run: Run) -> bool:
    """Whether it got to the end."""
    world = World(document.get("catalog", {}))
    gpus = world.gpus()
    world.from_first(lambda: _check_folder(run))
    batches.seed_host(run.seed)
    training = factory.build(factory.find(document["model"]), "cpu")
    if training.data is None:
        raise PlanError("To be trained, the factory must return a Training with `data`.")

    def fit() -> fitting.Layout:
        found, is_fresh = _graph(document, training, world)
        splits = found.origin != "module-list" or (
            module_list.is_sequence(training.model) and training.loss is not None
        )
        return fitting.fit(document, found, gpus, splits, may_reuse=not is_fresh)

    layout = world.from_first(fit)
    world.say("\n".join(layout.lines))
    if world.device.type == "cpu":
        world.say("It runs on CPUs, so the prediction does not apply.")
    finished = Loop(world, training, layout, run).train()
    world.say("Finished." if finished else "Stopped early. The same command resumes from here.")
    world.wait()
    dist.destroy_process_group()
    return finished


def _check_folder(run: Run) -> None:
    """Now, and not after hours of training."""
    try:
        run.folder.mkdir(parents=True, exist_ok=True)
        (run.folder / ".writable").touch()
        (run.folder / ".writable").unlink()
    except OSError as error:
        raise PlanError(f"Cannot write checkpoints to {run.folder}: {error.strerror}.") from None


def _graph(document: dict[str, Any], training: Training, world: World) -> tuple[Graph, bool]:
    """The plan's own, unless there is none or the model has changed."""
    if document.get("graph"):
        saved = graph.from_json(document["graph"])
        planned = sum(weight.bytes for weight in saved.weights.values() if weight.trainable)
        if planned == sum(size_of(p) for p in training.model.parameters() if p.requires_grad):
            return saved, False
        world.say("The model has changed since it was planned, so it is profiled again.")
    with torch.random.fork_rng(devices=[]):
        return profile.of_training(training, document["model"]), True
