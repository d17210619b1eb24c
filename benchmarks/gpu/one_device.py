"""The checks of training and of the commands that need one GPU."""

import statistics
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
import torchvision

from benchmarks.classification import throughput
from benchmarks.gpu.plan import NanAtStep3, NoWaiting, Plan, SignalAtStep, Skipped, calling, weights
from benchmarks.gpu.timings import resnet_setting
from lightning_recipes import Interrupted, Run, audit, evaluate, load, predict, protect, train
from lightning_recipes.classification.data import ClassificationDataModule

# What each demo's recipe says that it reaches: a score, and the number or the other score that it must beat.
FLOORS: dict[str, tuple[str, float | str]] = {
    "demo_classify": ("val/top1", 0.97),
    "demo_int8": ("val/top1", 0.97),
    "demo_reid": ("val/rank1", 0.9),
    "demo_sr": ("val/psnr", "val/psnr_bicubic"),
}


def held_to_score(name: str, scores: Any) -> str:
    metric, floor = FLOORS[name]
    floor = scores[floor] if isinstance(floor, str) else floor
    assert scores[metric] > floor, f"{metric} is {scores[metric]:.4f}, and should be above {floor:.4f}"
    return f"{metric} {scores[metric]:.4f} > {floor:.4f}"


def demo(plan: Plan, name: str, more: dict[str, Any]) -> str:
    scores = train(name, plan.keys() | more).metrics
    return f"too short for its score: {scores[FLOORS[name][0]]:.4f}" if plan.short else held_to_score(name, scores)


@cache
def classifier(plan: Plan) -> Run:
    return train("demo_classify", plan.keys())


def taught(plan: Plan) -> str:
    return demo(plan, "demo_classify", {"teacher.checkpoint": classifier(plan).dir})


def distilled(plan: Plan) -> str:
    """Trains on cached logits and a pile of unlabelled photos, with mixing."""
    keys = {"teacher.checkpoint": classifier(plan).dir, "teacher.cache": True, "data.unlabelled_root": plan.few_photos}
    return no_waiting(plan, "demo_classify", keys | {"augment.mixup": 0.2})


def adversarial(plan: Plan, more: dict[str, Any]) -> str:
    """The perceptual network has random weights, since there may be no network to download from."""
    torch.save(torchvision.models.squeezenet1_1().state_dict(), file := plan.folder / "squeezenet.pt")
    keys = {"loss.perceptual_weight": 1, "loss.gan_weight": 0.1, "discriminator.width": 8, "ema.decay": 0.9}
    return no_waiting(plan, "demo_sr", keys | {"perceptual.name": "squeezenet1_1", "perceptual.init_from": file} | more)


def compiled(plan: Plan, more: dict[str, Any]) -> str:
    with torch.compiler.set_stance("force_eager" if plan.short else "default"):
        return demo(plan, "demo_classify", {"compile": "reduce-overhead"} | more)


def resume(plan: Plan) -> str:
    keys = plan.keys(steps=4 if plan.short else 60) | {"trainer.precision": "16", "trainer.deterministic": True}
    unbroken = train("demo_classify", keys)
    try:
        train("demo_classify", keys | calling(SignalAtStep, step=keys["trainer.max_steps"] // 2) | {"run_dir": "cut"})
    except Interrupted:
        torch.testing.assert_close(weights(train(resume="cut")), weights(unbroken), rtol=0, atol=0)
        return "bit for bit"
    raise AssertionError("the signal did not stop the run")


NAN_KEYS = {"checkpointing.keep_every_steps": 1} | calling(NanAtStep3)


def forced_nan(plan: Plan, more: dict[str, Any]) -> str:
    return skipped_step_3(train("demo_classify", plan.keys(steps=4) | NAN_KEYS | more))


def skipped_step_3(run: Run) -> str:
    before, after, later = (weights(run, f"step_{step:08d}") for step in (2, 3, 4))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert all(tensor.isfinite().all() for tensor in later.values()), "the next step is not finite"
    assert any(not torch.equal(later[key], after[key]) for key in later if key.endswith("weight")), "training stopped"
    return "its step changed nothing"


def no_waiting(plan: Plan, name: str, more: dict[str, Any]) -> str:
    train(name, plan.keys(steps=8) | {"trainer.limit_val_batches": 0} | calling(NoWaiting) | more)
    return "four steps with no wait" if plan.on_gpu else "a CPU has nothing to wait for"


def evaluated(plan: Plan) -> str:
    return same_on_cpu(plan, classifier(plan))


def same_on_cpu(plan: Plan, run: Run) -> str:
    here, on_cpu = (evaluate(run.dir, plan.scoring_keys(device)).metrics for device in (plan.device, "cpu"))
    losses = [scores["val/loss"] for scores in (run.metrics, here, on_cpu)]
    assert max(losses) - min(losses) < 1e-4, f"the run, the GPU and the CPU give losses of {losses}"
    return f"val/loss {losses[1]:.5f}, and {losses[2]:.5f} on the CPU"


def predicted(plan: Plan) -> str:
    rows = []
    for position, device in enumerate((plan.device, "cpu")):
        output = Path(f"predicted-{position}.csv")
        predict(classifier(plan).dir, {"trainer.accelerator": device}, input=plan.few_photos, output=output)
        rows.append([line.split(",")[:2] for line in output.read_text().splitlines()[1:]])
    assert rows[0], "nothing was predicted"
    assert rows[0] == rows[1], "its classes are not the CPU's"
    return f"{len(rows[0])} classes as on the CPU"


def heat_maps(plan: Plan) -> str:
    model, photo = load(classifier(plan).dir), next(plan.few_photos.glob("*/*"))
    reference, found = (model.to(device).heatmap(photo, model.classes[0]) for device in ("cpu", plan.device))
    difference = abs(found - reference).max()
    assert difference < 0.02, f"its map is up to {difference:.2f} from the CPU's"
    return f"within {difference:.1e} of the CPU's"


def protected(plan: Plan) -> str:
    device = {"trainer.accelerator": plan.device}
    file = protect(classifier(plan).dir, device, output="protected.int8", calibration_images=16 if plan.short else 256)
    before, after = (
        evaluate(model, plan.scoring_keys(plan.device)).metrics["val/top1"] for model in (classifier(plan).dir, file)
    )
    assert plan.short or after > before - 0.03, f"top-1 fell from {before:.4f} to {after:.4f}"
    return f"top-1 {before:.4f} before, {after:.4f} after"


def audited(plan: Plan) -> str:
    found = []
    for position, device in enumerate((plan.device, "cpu")):
        keys = {"trainer.accelerator": device, "data.root": plan.small_photos, "data.workers": 0}
        folder = audit(None, keys, checkpoint=classifier(plan).dir, output=f"audit-{position}")
        found.append({table.name: len(table.read_text().splitlines()) for table in folder.glob("*.csv")})
    assert found[0], "no table was written"
    assert found[0] == found[1], f"its tables have {found[0]} lines, and the CPU's {found[1]}"
    return f"{len(found[0])} tables as long as the CPU's"


def hub_network(plan: Plan, recipe: str, tags: bool) -> str:
    """Trains a tiny DINOv2 from a folder, and scores the result on both devices."""
    if not find_spec("transformers"):
        raise Skipped("it needs transformers")
    if not (folder := plan.folder / "dinov2").exists():
        import transformers as hf

        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
        hf.Dinov2Model(hf.Dinov2Config(**sizes)).save_pretrained(folder)
        hf.BitImageProcessor(size={"shortest_edge": 36}, crop_size=32).save_pretrained(folder)
    keys = plan.keys(steps=2) | {"model.name": str(folder), "data.batch_size": 8, "data.multi_label": tags}
    root = plan.tags if tags else plan.small_photos
    run = train(recipe, keys | {"data.root": root, "data.val_root": root})
    return same_on_cpu(plan, run)


def first_batch(plan: Plan, device: str, split: str, augment: dict[str, Any], **keys: Any) -> torch.Tensor:
    settings = {"splits": [split], "augment": augment, "batch_size": 8 if plan.short else 32, "workers": 0}
    data = ClassificationDataModule(plan.small_photos, **settings, **keys)
    data.trainer = pl.Trainer(accelerator=device, devices=1, logger=False, enable_checkpointing=False)
    return next(iter(data.train_dataloader() if split == "train" else data.val_dataloader()[0]))["image"]


def same_pixels(plan: Plan, images: torch.Tensor, reference: torch.Tensor, limit: float) -> float:
    assert images.device.type == plan.device, f"the batch was left on {images.device}"
    difference = (images.cpu().float() - reference.cpu()).abs().mean().item()
    assert difference < limit, f"its pixels are {difference:.1f} grey levels from the CPU's"
    return difference


TRICKS = {"policy": "randaugment", "jitter": 0.2, "erasing": 0.5, "shift": 4, "rotate": 20, "vertical_flip": 0.5}


def batched(plan: Plan, **keys: Any) -> str:
    reference = first_batch(plan, "cpu", "train", TRICKS, **keys)
    images = first_batch(plan, plan.device, "train", TRICKS | {"batched": True}, **keys)
    return f"within {same_pixels(plan, images, reference, 2):.2f} grey levels of the CPU's"


def dali(plan: Plan) -> str:
    """The pipeline's pixels beside the torch loader's, and then a run that is fed by it."""
    if not (find_spec("nvidia") and find_spec("nvidia.dali")):
        raise Skipped("it needs DALI")

    def difference(*view: Any, **keys: Any) -> float:
        ours = first_batch(plan, plan.device, *view, backend="dali", **keys)
        return same_pixels(plan, ours, first_batch(plan, "cpu", *view, **keys), 3)

    views = ("val", {}), ("train", {}), ("train", TRICKS)
    worst = max(difference(*view, resize=resize) for view in views for resize in ("center", "pad"))
    rates = throughput.recipe(resnet_setting(plan), "data.backend=dali")
    return f"within {worst:.2f} grey levels; ResNet-50 at {statistics.median(rates):,.0f} images/s"
