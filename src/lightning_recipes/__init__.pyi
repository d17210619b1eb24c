from .base.errors import Interrupted as Interrupted
from .base.errors import RecipeError as RecipeError
from .commands.audit import audit as audit
from .commands.check import Checkup as Checkup
from .commands.check import check as check
from .commands.evaluate import evaluate as evaluate
from .commands.export import export as export
from .commands.faults import faults as faults
from .commands.pack import pack as pack
from .commands.predict import load as load
from .commands.predict import predict as predict
from .commands.protect import protect as protect
from .commands.report import report as report
from .commands.train import train as train
from .config.compose import load_recipe as load_recipe
from .config.files import list_recipes as list_recipes
from .engine.run_folder.result import Result as Result
from .engine.run_folder.result import Run as Run

__version__: str
