"""Runs programs with PyTorch's optimizer and with paramd's, and saves what each ends with.

run.py FOLDER RANKS ADDRESS,ADDRESS PROGRAM/VARIANT...
"""

import gc
import os
import sys
import traceback
import warnings
from pathlib import Path

import torch
import with_checkpoint
import with_hugging_face
import with_lightning
from kit import IDS, Kit

import paramd

PROGRAMS = vars(with_lightning) | vars(with_hugging_face) | vars(with_checkpoint)


def weights_of(model):
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    weights = {k: v.detach().clone() for k, v in tensors.items() if not k.startswith("embedding.")}
    if hasattr(model, "embedding"):
        with torch.no_grad():
            weights["embedding.weight"] = model.embedding(torch.arange(IDS))
    return weights


def left_in_job(optimizer):
    optimizer.close()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    with optimizer.client.open_job(optimizer.job.name, role="observer") as job:
        weights = job.pull()
        for name in job.describe().tables:
            weights[f"{name}.weight"] = job.lookup({name: list(range(IDS))})[name]
    return {name: torch.tensor(values) for name, values in weights.items()}


def results_of(program, kit):
    results = {}
    for run, model in program(kit):
        results[run] = {"model": weights_of(model)}
        if kit.place:
            results[run]["job"] = left_in_job(kit.optimizers[-1])
        for optimizer in kit.optimizers if kit.addresses else ():
            optimizer.close()
        kit.optimizers.clear()
        # Or a rank could join the job again while the other still reads it.
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
    return results


def main(folder, ranks, addresses, *cases):
    gc.freeze()  # The Trainer collects garbage several times in a run.
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", paramd.ConfigWarning)
    rank = int(os.environ.get("LOCAL_RANK", "0"))
    for case in cases:
        program, variant = case.split("/")
        if not program.startswith("lightning") and ranks != "1":
            # As torchrun and Accelerate's launcher set them.
            os.environ.update(RANK=str(rank), WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
        name = f"{program}-{variant}-{ranks}"
        servers = [] if variant == "torch" else addresses.split(",")
        kit = Kit(name, Path(folder, name), int(ranks), servers, has_table=variant == "table")
        try:
            results = results_of(PROGRAMS[program], kit)
        except Exception:
            results = traceback.format_exc()
        torch.save(results, Path(folder, f"{name}-{rank}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
