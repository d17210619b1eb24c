"""Passes of a teacher over whole sets: its logits for the training images, once, and its scores beside a student's."""

import statistics
import time
from itertools import filterfalse, islice
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from lightning_recipes.base import ranks
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.precision import full_precision
from lightning_recipes.classification import metrics
from lightning_recipes.classification.facts import NetworkSummary
from lightning_recipes.classification.samples import ClassSamples
from lightning_recipes.classification.teacher import Teacher
from lightning_recipes.core.data import TaskDataModule
from lightning_recipes.data.sampling import ScoreBatchSampler, is_padding, limited
from lightning_recipes.networks.features import (
    FeatureCache,
    all_logits,
    concatenate,
    extract_features,
    find_head,
    logits_and_features,
)
from lightning_recipes.networks.probing import choose_memory_format, evaluating
from lightning_recipes.schema.spec import InputSpec

if TYPE_CHECKING:
    from lightning_recipes.classification.module import ClassificationModule

_TIMINGS = 7


class TeacherPass(pl.Callback):
    """`teacher.cache`: before the first step, gives the module the teacher's logits for every training image."""

    def on_fit_start(self, trainer: pl.Trainer, module: Any) -> None:
        data: Any = getattr(trainer, "datamodule", None)
        if not isinstance(getattr(data, "train_set", None), ClassSamples):
            raise RecipeError("teacher.cache needs a ClassificationDataModule: call trainer.fit(module, data).")
        place = {"rank": trainer.global_rank, "world_size": trainer.world_size}
        sampler = ScoreBatchSampler(len(data.train_set), batch_size=data.score_batch_size(), **place)
        own, cache = _logits(module.teacher, data, data.train_set, sampler, module.device)
        found = concatenate(ranks.gather(own))
        module.teacher_logits = found["features"][found["index"].argsort()].to(module.device)
        module.teacher.network.cpu()
        cache.say_use("Teacher", len(data.train_set))


def _logits(
    teacher: Teacher,
    data: TaskDataModule,
    samples: ClassSamples,
    sampler: ScoreBatchSampler,
    device: torch.device,
    limit: float | None = None,
) -> tuple[dict[str, Tensor], FeatureCache]:
    """Returns the logits as `features`, with `index` and `label`, and the cache that was used.

    The teacher sees each image as it would score it. The cache holds what its head takes, where it has one, so a
    teacher whose head is fitted anew costs no second pass.
    """
    network, normalize = teacher.network.to(device), teacher.normalize.to(device)
    head = find_head(network, normalize(teacher.spec.example().to(device)))
    head = head if head and head.gives_logits else None
    cache = FeatureCache.of(network, head and head.name, teacher.spec, {})

    def cached_part(images: Tensor) -> Tensor:
        inputs = normalize(images)
        return logits_and_features(network, inputs)[1] if head else all_logits(network(inputs))[0]

    def compute(images: Tensor) -> Tensor:
        found = cache.features(images.to(device), cached_part)
        return head.layer(found) if head else found

    count = limited(len(sampler), limit)
    batches = filterfalse(
        is_padding, islice(TaskDataModule.loader(data, samples.seen_as(teacher.spec), sampler), count)
    )
    with torch.no_grad(), full_precision(device):
        return extract_features(compute, batches, count, ["index", "label"], "Teacher"), cache


def summarize_teacher(
    teacher: Teacher, student: "ClassificationModule", data: TaskDataModule, limit: float | None
) -> NetworkSummary:
    """Scores the teacher on the student's first validation set, or on the batches of it that `limit` leaves."""
    samples: Any = data.scored_sets["val"][0]
    sampler = ScoreBatchSampler(len(samples), batch_size=data.score_batch_size())
    found, _ = _logits(teacher, data, samples, sampler, student.device, limit)
    if student.multi_label:
        scores = metrics.tag_scores(metrics.tag_record(found["features"], found["label"]), None)
    else:
        scores = metrics.scores(student.own_metrics, metrics.record(found["features"], found["label"]))
    return summarize(teacher.network.cpu(), teacher.spec, scores)


def summarize(network: nn.Module, spec: InputSpec, scores: dict[str, float]) -> NetworkSummary:
    """Measures a network that is on the CPU."""
    inputs, seconds = choose_memory_format(network, spec)(spec.example()), []
    with evaluating(network):
        for _ in range(_TIMINGS):
            start = time.perf_counter()
            network(inputs)
            seconds.append(time.perf_counter() - start)
    size = sum(tensor.nbytes for tensor in network.state_dict().values())
    return NetworkSummary(scores=scores, size=size, seconds=statistics.median(seconds))
