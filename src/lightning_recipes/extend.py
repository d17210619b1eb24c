"""What a task of your own is built from. The rest of `core` may change between releases."""

from lightning_recipes.core.data import Facts, Inventory, Samples, TaskDataModule
from lightning_recipes.core.files import write_csv
from lightning_recipes.core.images import for_scoring, read_image
from lightning_recipes.core.listing import FileList, image_files
from lightning_recipes.core.module import TaskModule
from lightning_recipes.core.pictures import Chart, Gallery, Grid, tile, training_samples
from lightning_recipes.core.predictor import Predictor, as_list
from lightning_recipes.core.schema import RecipeConfig
from lightning_recipes.core.section import Section
from lightning_recipes.core.spec import InputSpec
from lightning_recipes.core.task import Task

__all__ = [
    "Chart",
    "Facts",
    "FileList",
    "Gallery",
    "Grid",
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
    "for_scoring",
    "image_files",
    "read_image",
    "tile",
    "training_samples",
    "write_csv",
]
