from .data import ClassificationDataModule as ClassificationDataModule
from .metrics import BalancedAccuracy as BalancedAccuracy
from .module import ClassificationModule as ClassificationModule
from .predictor import Classifier as Classifier
from .predictor import Prediction as Prediction
from .teacher import Teacher as Teacher
