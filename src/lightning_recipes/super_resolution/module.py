"""The super-resolution LightningModule."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from pytorch_lightning.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torchmetrics import MeanMetric

from lightning_recipes.base import ranks
from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.precision import full_precision
from lightning_recipes.core.module import TaskModule
from lightning_recipes.core.optimization import Loss, parse_loss, with_own_rate
from lightning_recipes.core.scoring import Records, compute_on_full_set
from lightning_recipes.schema.optimizer import EmaConfig
from lightning_recipes.schema.recipe import ModelConfig
from lightning_recipes.schema.section import checked
from lightning_recipes.super_resolution.adversarial import Discriminator, adversarial_losses
from lightning_recipes.super_resolution.config import (
    DIRECTIONS,
    DiscriminatorConfig,
    LossConfig,
    PerceptualConfig,
    ScoringConfig,
    SuperResolutionScheduleConfig,
    UpscaleConfig,
)
from lightning_recipes.super_resolution.facts import spec_for
from lightning_recipes.super_resolution.metrics import PSNR, SSIM, Protocol
from lightning_recipes.super_resolution.networks import build_network, model_keys, pad_as_needed
from lightning_recipes.super_resolution.perceptual import PerceptualDistance
from lightning_recipes.super_resolution.pixels.bitmaps import to_pillow
from lightning_recipes.super_resolution.pixels.depth import as_floats, rounded
from lightning_recipes.super_resolution.pixels.resize import Bicubic
from lightning_recipes.super_resolution.tiling import Forward, Tiling

_CROPS, _CROP_SIDE = 4, 96


class SuperResolutionModule(TaskModule):
    """Trains an upscaler with the L1 loss, which it reports in 8-bit grey levels, and scores it beside bicubic.

    A batch is a `SuperResolutionDataModule`'s, or a pair of inputs and targets: integers, or floats in [0, 1].

    Args:
        network: A module from floats in [0, 1] to larger ones, a name such as `edsr` or `spandrel/Compact`,
            or the `model.*` keys of a recipe.
        scale: How many times larger each side of the output is.
        channels: 3 for RGB or 1 for grey.
        scoring: The `scoring.*` keys of a recipe.
        upscale: The `upscale.*` keys of a recipe.
        schedule: The `schedule.*` keys of a recipe.
        train_in_fp32: Opt out of the Trainer's mixed precision, which would round a 16-bit image's pixels.
        loss: Any callable of (outputs, targets) in [0, 1], or the `loss.*` keys of a recipe.
        perceptual: The `perceptual.*` keys, for `loss.perceptual_weight`.
        discriminator: The `discriminator.*` keys, for `loss.gan_weight`. The network is `module.discriminator`.
        ema: The `ema.*` keys. The averaged network is then `module.ema.module`.
        monitor: The score by which raw and averaged weights are compared. With None, the averaged ones win.
        **training: Those of `TaskModule`: `optimizer`, `seed`, `score_in_fp32` and `metrics`.
    """

    task_name, main_score = "super_resolution", "psnr"
    directions = DIRECTIONS
    shared_scores = ("count", "psnr_bicubic", "ssim_bicubic")
    has_auto_precision = False
    """It is true if a run chose the Trainer's precision, and the user did not."""

    def __init__(
        self,
        network: nn.Module | str | Mapping[str, Any],
        scale: int,
        *,
        channels: int = 3,
        scoring: ScoringConfig | Mapping[str, Any] | None = None,
        upscale: UpscaleConfig | Mapping[str, Any] | None = None,
        schedule: SuperResolutionScheduleConfig | Mapping[str, Any] | None = None,
        train_in_fp32: bool = False,
        loss: LossConfig | Mapping[str, Any] | Loss | None = None,
        perceptual: PerceptualConfig | Mapping[str, Any] | None = None,
        discriminator: DiscriminatorConfig | Mapping[str, Any] | None = None,
        ema: EmaConfig | Mapping[str, Any] | None = None,
        monitor: str | None = "val/psnr",
        **training: Any,
    ) -> None:
        spec, model = spec_for(channels), model_keys(network)
        built = network if isinstance(network, nn.Module) else build_network(model or ModelConfig(), scale, spec)
        if model is None and not hasattr(built, "size_multiple"):
            pad_as_needed(built, scale, channels)
        schedule = checked(SuperResolutionScheduleConfig, schedule, "schedule.")
        super().__init__(built, spec, schedule=schedule, **training)
        self.keep_average(ema, monitor)
        self.has_unused_parameters |= getattr(built, "has_unused_parameters", False)
        self.network_config, (self.loss_config, self.own_loss) = model, parse_loss(LossConfig, loss)
        self.perceptual_config = checked(PerceptualConfig, perceptual, "perceptual.")
        self.perceptual: PerceptualDistance | None = None
        if self.loss_config.compares_features:
            self.perceptual = PerceptualDistance(self.perceptual_config)
        self.discriminator_config = checked(DiscriminatorConfig, discriminator, "discriminator.")
        if self.loss_config.gan_weight:
            self.discriminator = Discriminator(channels, self.discriminator_config.width)
        self.scale, self.tail_only_steps, self.train_in_fp32 = scale, schedule.tail_only_steps, train_in_fp32
        if self.tail_only_steps and not isinstance(getattr(built, "tail", None), nn.Module):
            raise RecipeError("schedule.tail_only_steps needs a network with a submodule named `tail`.")
        self.scoring_config = scoring = checked(ScoringConfig, scoring, "scoring.")
        border = scale if scoring.border is None else scoring.border
        self.protocol = Protocol("grey" if channels == 1 else scoring.color, border, scoring.bits)
        settings: Any = {"border": border, "color": scoring.color, "bits": scoring.bits}
        self.psnr, self.ssim, self.mean = PSNR(**settings), SSIM(**settings), MeanMetric(nan_strategy="disable")
        self.tiling = Tiling(built, scale, checked(UpscaleConfig, upscale, "upscale."))
        self.bicubic = Bicubic(scale, channels)
        self.crops: dict[str, Tensor] = {}
        """The latest scoring's crops, by `SET/crop_N`: bicubic, ours and the truth side by side, as C×H×W uint8."""

    def forward(self, images: Tensor) -> Tensor:
        """Returns the larger images as floats, white at 1 and not clamped."""
        return self.network(self.normalize(images))

    # Training

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        values = self.losses(batch)
        self.log_training(values)
        return values["loss"]

    def losses(self, batch: Any) -> dict[str, Tensor]:
        images, targets = _pair(batch)
        frozen = self._frozen()
        with full_precision(self.device, self.train_in_fp32), self._freezing(frozen) if frozen else nullcontext():
            outputs = self(images)
        outputs, targets, weights = outputs.float(), as_floats(targets), self.loss_config
        # In grey levels, as published: the optimizers' epsilons were chosen for gradients of that size.
        unit = 1 if self.own_loss else 255
        loss = pixel_loss = unit * (self.own_loss or functional.l1_loss)(outputs, targets)
        parts = {}
        if self.perceptual and weights.perceptual_weight:
            parts["loss_perceptual"] = self.perceptual(outputs, targets).mean()
            loss = loss + unit * weights.perceptual_weight * parts["loss_perceptual"]
        if weights.gan_weight:
            parts["loss_gan"], parts["loss_discriminator"] = adversarial_losses(self.discriminator, outputs, targets)
            loss = loss + unit * weights.gan_weight * parts["loss_gan"] + parts["loss_discriminator"]
        if frozen and ranks.world_size() > 1:
            # DDP waits for a gradient of each parameter. Telling it not to would slow every later step too.
            loss = loss + 0 * torch.stack([parameter.sum() for parameter in frozen]).sum()
        return {"loss": loss} | ({"loss_pixels": pixel_loss, **parts} if parts else {})

    def parameter_groups(self, ask_network: bool = True) -> list[dict[str, Any]]:
        groups = super().parameter_groups(ask_network)
        if not self.loss_config.gan_weight:
            return groups
        return with_own_rate(groups, self.discriminator, self.discriminator_config.lr_scale)

    def on_fit_start(self) -> None:
        say(f"Scores   {self._protocol_line()}")
        if (precision := self.trainer.precision) in getattr(self.network, "unsafe_precisions", ()):
            if self.has_auto_precision:
                self.train_in_fp32 = self.score_in_fp32 = True
                say(f"Note     spandrel marks this network as unsafe in {precision}, so it trains in fp32.")
            elif not self.train_in_fp32:
                warn(f"spandrel marks this network as unsafe in {precision}. Train it with trainer.precision=32.")

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        for parameter in self._frozen():
            parameter.grad = None  # With zeros, weight decay would still move it.
        super().on_before_optimizer_step(optimizer)

    def _frozen(self) -> list[nn.Parameter]:
        """Returns the trainable parameters that this step leaves alone."""
        if self.global_step >= self.tail_only_steps:
            return []
        return [p for name, p in self.network.named_parameters() if p.requires_grad and not name.startswith("tail.")]

    @contextmanager
    def _freezing(self, frozen: list[nn.Parameter]) -> Iterator[None]:
        """Keeps the backward pass out of the body, and leaves its running statistics as they are."""
        layers = [
            m for name, m in self.network.named_modules() if m.training and name.split(".")[0] not in ("", "tail")
        ]

        def switch(on: bool) -> None:
            for parameter in frozen:
                parameter.requires_grad_(on)
            for layer in layers:
                layer.training = on

        switch(False)
        try:
            yield
        finally:
            switch(True)

    # Scoring

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.score_batch(batch, dataloader_idx)

    def measure(self, batch: Any) -> Records:
        images, targets = _pair(batch)
        dtype = self.protocol.dtype
        networks: dict[str, Forward] = {"": self}
        if (average := self.ema) is not None:
            networks["ema"] = lambda tile: average(self.normalize(tile))
        outputs = {name: self.tiling.upscale(network, images, dtype) for name, network in networks.items()}
        perceptual = {
            f"perceptual_{name}".rstrip("_"): self.perceptual.score(as_floats(ours), as_floats(targets))
            for name, ours in outputs.items()
            if self.perceptual
        }
        for name, ours in outputs.items() if self.added_metrics.specs else ():
            self.update_metrics(as_floats(ours).contiguous(), as_floats(targets).contiguous(), variant=name)
        plain = Tiling(self.bicubic, self.scale, UpscaleConfig())
        outputs["bicubic"] = plain.upscale(lambda tile: self.bicubic(self.normalize(tile)), images, dtype)
        if isinstance(batch, Mapping) and "set" in batch and (index := int(batch["index"][0])) < _CROPS:
            ours = outputs["ema" if average is not None and self.weights_variant == "ema" else ""]
            self.crops[f"{batch['set']}/crop_{index}"] = _side_by_side([outputs["bicubic"][0], ours[0], targets[0]])
        rows = []
        for position, target in enumerate(targets):
            truth = self.protocol.planes(target)
            planes = (self.protocol.planes(each[position]) for each in outputs.values())
            rows.append(torch.stack([m.of_planes(each, truth) for each in planes for m in (self.psnr, self.ssim)]))
        names = (f"{metric}_{name}".rstrip("_") for name in outputs for metric in ("psnr", "ssim"))
        return dict(zip(names, torch.stack(rows).T, strict=True)) | perceptual

    def summarize(self, records: Records) -> dict[str, float]:
        return {
            name: compute_on_full_set(self.mean, records[name])
            for name in ("psnr", "psnr_bicubic", "ssim", "ssim_bicubic", "perceptual")
            if name in records and name not in self.added_metrics.specs
        }

    def explain(self, records: Records) -> dict[str, Any]:
        line = self._protocol_line()
        first = records is next(iter(self.records.values()), records)
        return {
            "protocol": line,
            "per_image": {name: values.tolist() for name, values in self.preferred(records).items() if name != "index"},
            "notes": [f"Protocol: {line}"] if first else [],
        }

    def _protocol_line(self) -> str:
        config = self.tiling.config
        line = f"PSNR and SSIM at ×{self.scale} on {self.protocol}"
        if config.self_ensemble:
            line += ", with the ×8 self-ensemble"
        if config.tile and not self.tiling.is_exact:
            line += (
                ", outputs above 4.2 megapixels in tiles" if config.tile == "auto" else f", in tiles of {config.tile}"
            )
        return line

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        self.crops = {}

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        self.crops = dict(sorted(item for crops in ranks.gather(self.crops) for item in crops.items()))
        if self.trainer.sanity_checking or not self.trainer.is_global_zero:
            return
        for name, crop in self.crops.items():
            for logger in self.loggers:
                if isinstance(logger, TensorBoardLogger):
                    logger.experiment.add_image(name, crop, self.global_step)
                elif hasattr(logger, "log_image"):
                    logger.log_image(name, [to_pillow(crop.permute(1, 2, 0).numpy())], step=self.global_step)

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        data = {"scale": self.scale, "channels": self.spec.channels}
        keys = {"data": data, "scoring": self.scoring_config, "upscale": self.tiling.config}
        if self.perceptual:
            keys |= {"loss": self.loss_config, "perceptual": self.perceptual_config}
        return keys, {"scale": self.scale}


def _pair(batch: Any) -> tuple[Tensor, Tensor]:
    images, targets = (batch["image"], batch["target"]) if isinstance(batch, Mapping) else batch
    return images, targets


def worst_squares(images: Sequence[Tensor]) -> list[Tensor]:
    """Returns the same square of each image, in 8 bits.

    It lies where the first differs most from the last. For bicubic and the truth, it so stays put through a run.
    """
    images = [rounded(image, torch.uint8).cpu() for image in images]
    side = min(_CROP_SIDE, *images[0].shape[1:])
    errors = (images[0].short() - images[-1]).abs_().sum(0, keepdim=True, dtype=torch.float32)
    errors = functional.avg_pool2d(errors, side, stride := max(1, side // 2))
    top, left = (position * stride for position in divmod(int(errors.argmax()), errors.shape[2]))
    return [image[:, top : top + side, left : left + side] for image in images]


def _side_by_side(images: Sequence[Tensor]) -> Tensor:
    return torch.cat([functional.pad(square, (2, 2), value=255) for square in worst_squares(images)], 2)
