"""Classifies handwritten digits, with any number of workers:

    torchrun --standalone --nproc-per-node 2 examples/digits/train.py

It uses the server at $PARAMD_ADDRESS, or else starts one. The images are E. Alpaydin's and
C. Kaynak's, from the UCI Machine Learning Repository (CC BY 4.0), as scikit-learn ships them.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

import paramd.torch

BATCH = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", default="digits")
    parser.add_argument("--steps", type=int, default=300)
    flags = parser.parse_args()

    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.target)
    torch.manual_seed(0)
    held_out, train = torch.randperm(len(labels)).split([360, len(labels) - 360])
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(512, 10)),
    )
    optimizer = paramd.torch.Adan(
        model.named_parameters(),
        job=flags.job,
        lr=0.01,
        weight_decay=0.02,
        schedule={"type": "cosine_decay", "decay_steps": flags.steps},
        average="thinc",
    )

    # The step is the job's, so a worker that is started again carries on where the others are.
    rank = optimizer.job.rank or 0
    while (step := optimizer.job.step) < flags.steps:
        draw = torch.Generator().manual_seed(rank * flags.steps + step)
        batch = train[torch.randint(len(train), (BATCH,), generator=draw)]
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 100 == 0:
            print(f"step {step:4}  loss {loss.item():.3f}", flush=True)

    if rank == 0:
        with torch.no_grad(), optimizer.averaged():
            right = model.eval()(images[held_out]).argmax(1) == labels[held_out]
        print(f"held-out accuracy {right.float().mean():.3f} after {step} steps")


if __name__ == "__main__":
    main()
