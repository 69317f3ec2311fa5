"""Programs for Lightning. The first starts the other rank, as its launcher does."""

import datetime

import lightning
import torch
from kit import SAVED_STEP, STEPS, Net, loader, remaining
from lightning.pytorch import callbacks, plugins, strategies, tuner


def module(kit, *, is_blank=False, overflow_at=None):
    class Module(Net, lightning.LightningModule):
        lr = None

        def training_step(self, batch, index):
            # Half precision would magnify the last bit of a weight. The scaler works all the same.
            with torch.autocast("cpu", enabled=False):
                loss = self(**batch)["loss"]
            return loss * torch.inf if index == overflow_at else loss

        def validation_step(self, batch, index):
            self(**batch)

        def configure_optimizers(self):
            optimizer = kit.optimizer(self.parameters())
            if self.lr is not None:
                optimizer.param_groups[0]["lr"] = self.lr
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]

    return kit.model(Module, is_blank=is_blank)


def trainer(kit, **options):
    timeout = datetime.timedelta(seconds=90)
    options = {"max_epochs": 4, "limit_val_batches": 0, "enable_checkpointing": False, **options}
    return lightning.Trainer(
        accelerator="cpu",
        devices=kit.ranks,
        strategy=strategies.DDPStrategy(timeout=timeout) if kit.ranks > 1 else "auto",
        default_root_dir=kit.folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        **options,
    )


def data(kit, steps=2):
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return loader(steps, kit.ranks, self.trainer.global_rank)

        val_dataloader = train_dataloader

    return Data()


def lightning_with_one_line_swapped(kit):
    kit.go_to("no address")
    model = module(kit)
    trainer(kit).fit(model, data(kit))
    yield "run", model


def saver(folder):
    return callbacks.ModelCheckpoint(folder, "{step}", auto_insert_metric_name=False, save_top_k=-1)


def resumed(kit, more_callbacks=list, **options):
    path = kit.folder / f"{SAVED_STEP}.ckpt"
    for where in kit.resumptions():
        model = module(kit, is_blank=bool(where))
        saving = saver(kit.folder / (where or ""))
        fitter = trainer(
            kit, callbacks=[saving, *more_callbacks()], enable_checkpointing=True, **options
        )
        fitter.fit(model, data(kit), ckpt_path=where and path)
        yield where or "unbroken", model


def lightning_resumed(kit):
    yield from resumed(kit)


def lightning_resumed_with_averages(kit):
    """It swaps the averages in and out for each validation, and ends on them."""
    yield from resumed(kit, lambda: [callbacks.EMAWeightAveraging(decay=0.5)], limit_val_batches=1)


def lightning_stochastic_weight_averaging(kit):
    kit.go_to("its job")
    model = module(kit)
    averaging = callbacks.StochasticWeightAveraging(0.01, 2, annealing_epochs=1, device="cpu")
    trainer(kit, callbacks=[averaging]).fit(model, data(kit))
    yield "run", model


def lightning_lr_find(kit):
    for where in ("its job", "no named job"):
        kit.go_to(where)
        model, fitter = module(kit), trainer(kit, max_epochs=1)
        search = {"min_lr": 1e-4, "max_lr": 0.05, "num_training": 16}
        tuner.Tuner(fitter).lr_find(model, data(kit, 16), **search)
        assert model.lr is not None
        fitter.fit(model, data(kit, 16))
        yield where, model


def lightning_clipping_under_mixed_precision(kit):
    kit.go_to("its job")
    model, scaler = module(kit, overflow_at=1), torch.amp.GradScaler("cpu", init_scale=1024)
    precision = plugins.MixedPrecision("16-mixed", "cpu", scaler)
    fitter = trainer(kit, max_epochs=1, gradient_clip_val=0.05, plugins=[precision])
    fitter.fit(model, data(kit, 6))
    assert scaler.get_scale() == 512
    yield "run", model


def lightning_fitting_again_from_the_weights_of_a_checkpoint(kit):
    """The second optimizer starts without state, as PyTorch's does."""
    kit.go_to("no named job")
    model, saving = module(kit), saver(kit.folder)
    fitter = trainer(kit, callbacks=[saving], enable_checkpointing=True, limit_val_batches=1)
    fitter.fit(model, data(kit))
    fitter.validate(model, data(kit), ckpt_path=kit.folder / f"{SAVED_STEP}.ckpt", verbose=False)
    trainer(kit, max_epochs=1).fit(model, data(kit))
    yield "run", model


def lightning_fabric_resumed(kit):
    for where in kit.resumptions():
        strategy = "ddp" if kit.ranks > 1 else "auto"
        fabric = lightning.Fabric(accelerator="cpu", devices=kit.ranks, strategy=strategy)
        fabric.launch()
        model = kit.model(is_blank=bool(where))
        wrapped, optimizer = fabric.setup(model, kit.optimizer(model.parameters()))
        path, state = kit.folder / "saved.ckpt", {"model": wrapped, "optimizer": optimizer}
        if where:
            fabric.load(path, state)
        for step, batch in remaining(loader(STEPS, kit.ranks, fabric.global_rank), where):
            optimizer.zero_grad()
            fabric.backward(wrapped(**batch)["loss"])
            optimizer.step()
            if step == SAVED_STEP:
                fabric.save(path, state)
        yield where or "unbroken", model
