"""Programs for the Trainer and for Accelerate."""

import accelerate
import torch
import transformers
from kit import BATCH, IDS, SAVED_STEP, STEPS, loader, remaining, samples


def trainer(kit, model, folder, *, is_optimizer_first=False, **options):
    arguments = transformers.TrainingArguments(
        kit.folder / folder,
        use_cpu=True,
        ddp_backend="gloo" if kit.ranks > 1 else None,
        ddp_find_unused_parameters=False,
        per_device_train_batch_size=BATCH,
        max_steps=STEPS,
        warmup_steps=2,
        weight_decay=0.1,
        max_grad_norm=0.5,
        report_to=[],
        disable_tqdm=True,
        **{"save_steps": SAVED_STEP, **options},
    )
    if is_optimizer_first:
        given = {"optimizers": (kit.optimizer(model.parameters()), None)}
    else:
        given = {"optimizer_cls_and_kwargs": kit.class_and_options()}
    data = {"train_dataset": samples(), "eval_dataset": samples(2 * BATCH)}
    return transformers.Trainer(model, arguments, **data, **given)


def train(kit, fitter, checkpoint=None):
    fitter.train(resume_from_checkpoint=checkpoint)
    kit.optimizers[:] = [fitter.optimizer.optimizer]


def resumed(kit, make, **options):
    path = str(kit.folder / "unbroken" / f"checkpoint-{SAVED_STEP}")
    for where in kit.resumptions():
        model = make(is_blank=bool(where))
        fitter = trainer(kit, model, where or "unbroken", **options)
        train(kit, fitter, where and path)
        yield where or "unbroken", model


def trainer_resumed(kit):
    yield from resumed(kit, kit.model)


def trainer_resumed_with_an_optimizer_made_first(kit):
    yield from resumed(kit, kit.model, is_optimizer_first=True, gradient_accumulation_steps=2)


def trainer_resumed_with_tied_weights(kit):
    def gpt2(is_blank):
        torch.manual_seed(int(is_blank))
        sizes = {"vocab_size": IDS, "n_positions": IDS, "n_embd": 8, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        return transformers.GPT2LMHeadModel(config)

    yield from resumed(kit, gpt2)


def trainer_loading_the_best_model(kit):
    kit.go_to("its job")
    model = kit.model()
    best = {"load_best_model_at_end": True, "metric_for_best_model": "earliness"}
    fitter = trainer(kit, model, "run", eval_strategy="steps", eval_steps=SAVED_STEP, **best)
    evaluate = fitter.evaluate
    fitter.evaluate = lambda **options: (
        evaluate(**options) | {"eval_earliness": -fitter.state.global_step}
    )
    train(kit, fitter)
    assert fitter.state.best_global_step == SAVED_STEP
    yield "run", model


def accelerate_resumed(kit):
    for where in kit.resumptions():
        accelerator = accelerate.Accelerator(cpu=True)
        model = kit.model(is_blank=bool(where))
        optimizer = kit.optimizer(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        wrapped, optimizer, scheduler, batches = accelerator.prepare(
            model, optimizer, scheduler, loader(STEPS * kit.ranks)
        )
        if where:
            accelerator.load_state(kit.folder)
        for step, batch in remaining(batches, where):
            optimizer.zero_grad()
            accelerator.backward(wrapped(**batch)["loss"])
            optimizer.step()
            scheduler.step()
            if step == SAVED_STEP:
                accelerator.save_state(kit.folder)
        yield where or "unbroken", model
