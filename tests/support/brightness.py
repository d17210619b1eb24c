"""A second task, which the library has never heard of: regress an image's brightness."""

from pathlib import Path

import torch
from torch import nn

from lightning_recipes.extend import (
    FileList,
    InputSpec,
    Predictor,
    RecipeConfig,
    Samples,
    Task,
    TaskDataModule,
    TaskModule,
    as_list,
    for_scoring,
    image_files,
    read_image,
    write_csv,
)

RECIPE = f"""
task: {__name__}.Brightness
monitor: val/error
optimizer: {{name: adam, lr: 0.01}}
trainer: {{max_epochs: 1}}
"""


class Pictures(Samples):
    def __init__(self, name, folder, spec):
        super().__init__(name)
        self.files, self.spec = FileList(folder, image_files(folder)), spec

    def __len__(self):
        return len(self.files)

    def sample(self, index, step):
        image = for_scoring(read_image(self.files[index]), self.spec)
        return {"image": image, "target": image.float().mean() / 255}


class Module(TaskModule):
    def measure(self, batch):
        return {"error": (self.network(self.normalize(batch["image"]))[:, 0] - batch["target"]).abs()}

    def losses(self, batch):
        return {"loss": self.measure(batch)["error"].mean()}

    def summarize(self, records):
        return {"error": records["error"].mean().item()}


class Meter(Predictor):
    def forward(self, images):
        return self.network(self.normalize(images))

    def predict(self, images):
        return [output.item() for output in self.outputs(as_list(images))]

    def write(self, files, output, options):
        write_csv(output, ["path", "brightness"], zip(files, self.predict(files), strict=True))


class Brightness(Task):
    config_type = RecipeConfig
    directions = {"error": "min"}

    def input_spec(self, saved):
        return saved or InputSpec(size=(4, 4))

    def data(self, spec, splits, saved):
        data, root = TaskDataModule(self.config.data, self.config.seed), Path(self.config.data.root)
        data.train_set = Pictures("train", root / "train", spec)
        data.scored_sets["val"] = [Pictures("val", root / "val", spec)]
        return data

    def network(self, spec, facts, *, pretrained):
        return nn.Sequential(nn.Flatten(), nn.Linear(torch.tensor(spec.size).prod() * 3, 1))

    def module(self, network, spec, facts, *, training):
        return Module(network, spec, **self.module_arguments())

    def predictor(self, network, spec, facts):
        return Meter(network, spec)
