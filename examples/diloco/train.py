"""Fine-tunes a small language model with streaming DiLoCo, and kills one of the workers midway.

The text is Python's language reference, as `help()` shows it, unless --text names a file.
"""

import argparse
import multiprocessing
from multiprocessing.connection import wait
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import paramd
import paramd.torch

JOB = "diloco"


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--inner-steps", type=int, default=10)
    parser.add_argument("--fragments", type=int, default=2)
    parser.add_argument("--overlap", type=int, default=1, help="inner steps while one travels")
    parser.add_argument("--compression", default="int4", help="int8, int4, topk or none")
    parser.add_argument("--tokens", type=int, default=128, help="in each sequence")
    parser.add_argument("--only", default="", help="train the parameters with this in their names")
    flags = parser.parse_args()
    if min(flags.workers, flags.rounds) < 2:
        parser.error("give at least 2 workers and 2 rounds")
    return flags


def load_model(flags: argparse.Namespace) -> Any:
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(flags.only in name)
    return model


def work(flags: argparse.Namespace, address: str, rank: int, sequences: Tensor) -> None:
    torch.set_num_threads(max(torch.get_num_threads() // flags.workers, 1))
    torch.manual_seed(rank)
    model = load_model(flags).train()
    inner = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
    place = {"address": address, "job": JOB, "rank": rank, "world_size": flags.workers}
    link = {key: vars(flags)[key] for key in ("fragments", "overlap", "compression")}
    with paramd.torch.DiLoCo(model, inner, flags.inner_steps, lease=3, **link, **place) as diloco:
        while (rounds := diloco.rounds) < flags.rounds:
            batch = sequences[torch.randint(len(sequences), (2,))]
            inner.zero_grad()
            model(batch, labels=batch).loss.backward()
            diloco.count_tokens(batch.numel())
            inner.step()
            if rank == 0 and diloco.rounds > rounds and (result := diloco.last_result):
                present = f"{result.workers} of {flags.workers} workers"
                print(f"round {diloco.rounds}: {present}", flush=True)


@torch.no_grad()
def loss_on(model: Any, sequences: Tensor) -> float:
    return float(model.eval()(sequences, labels=sequences).loss)


def main() -> None:
    flags = parse_flags()
    text = flags.text.read_text() if flags.text else "\n".join(dict.fromkeys(topics.values()))
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    tokens = torch.tensor(tokenizer(" ".join(text.split()), verbose=False)["input_ids"])
    torch.manual_seed(0)
    sequences = tokens.unfold(0, flags.tokens, flags.tokens)
    held_out, train = sequences[torch.randperm(len(sequences))].tensor_split([8])
    model = load_model(flags)

    with paramd.LocalCluster(shards=2) as cluster:
        spawn = multiprocessing.get_context("spawn")
        workers = [
            spawn.Process(target=work, args=(flags, cluster.address, rank, train), daemon=True)
            for rank in range(flags.workers)
        ]
        for worker in workers:
            worker.start()
        print(f"held-out loss before: {loss_on(model, held_out):.3f}", flush=True)
        client = paramd.connect(cluster.address)
        midway = flags.rounds // 2 * flags.fragments
        while JOB not in client.list_jobs() or client.describe_job(JOB).step < midway:
            if wait([worker.sentinel for worker in workers], timeout=0.05):
                raise SystemExit("a worker ended too soon")
        workers[-1].kill()
        print(f"killed worker {flags.workers - 1}", flush=True)
        for worker in workers:
            worker.join()
        observer = client.open_job(JOB, role="observer")
        paramd.torch.load_weights(model, observer)
        print(f"held-out loss after {flags.rounds} rounds: {loss_on(model, held_out):.3f}")


if __name__ == "__main__":
    main()
