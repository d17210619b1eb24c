"""What a task of your own is built from. Other internal names may change between releases."""

from lightning_recipes.base.text import write_csv
from lightning_recipes.core.data import ImageDataModule, TaskDataModule
from lightning_recipes.core.facts import Facts, Inventory
from lightning_recipes.core.module import TaskModule
from lightning_recipes.core.pictures import Chart, Gallery, Grid, tile, training_samples
from lightning_recipes.core.predictor import Predictor, as_list
from lightning_recipes.core.task import Task
from lightning_recipes.data.images import for_scoring, read_image
from lightning_recipes.data.listing import FileList, image_files
from lightning_recipes.data.sampling import Samples
from lightning_recipes.networks.zoo import find_architecture
from lightning_recipes.schema.recipe import RecipeConfig
from lightning_recipes.schema.section import Section
from lightning_recipes.schema.spec import InputSpec

__all__ = [
    "Chart",
    "Facts",
    "FileList",
    "Gallery",
    "Grid",
    "ImageDataModule",
    "InputSpec",
    "Inventory",
    "Predictor",
    "RecipeConfig",
    "Samples",
    "Section",
    "Task",
    "TaskDataModule",
    "TaskModule",
    "as_list",
    "find_architecture",
    "for_scoring",
    "image_files",
    "read_image",
    "tile",
    "training_samples",
    "write_csv",
]
