"""Programs for torch.distributed.checkpoint."""

import torch
from kit import SAVED_STEP, STEPS, loader, remaining
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict


def resumed(kit, wrap):
    rank = torch.distributed.get_rank() if kit.ranks > 1 else 0
    batches = loader(STEPS, kit.ranks, rank)
    for where in kit.resumptions():
        model = kit.model(is_blank=bool(where))
        wrapped = wrap(model)
        optimizer = kit.optimizer(wrapped.parameters())
        if where:
            state = dict(zip("mo", get_state_dict(wrapped, optimizer), strict=True))
            checkpoint.load(state, checkpoint_id=kit.folder)
            set_state_dict(
                wrapped, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
            )
        for step, batch in remaining(batches, where):
            optimizer.zero_grad()
            wrapped(**batch)["loss"].backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.9
            if step == SAVED_STEP:
                state = dict(zip("mo", get_state_dict(wrapped, optimizer), strict=True))
                checkpoint.save(state, checkpoint_id=kit.folder)
        yield where or "unbroken", model


def distributed_checkpoint_resumed(kit):
    ddp = torch.nn.parallel.DistributedDataParallel
    yield from resumed(kit, ddp if kit.ranks > 1 else lambda model: model)
