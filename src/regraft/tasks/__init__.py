"""All that a family needs of the core to give it a task to train by, and a kind of model to use."""

# ruff: noqa: F401
from regraft.evaluation.result import Evaluator
from regraft.tasks.kind import DataOptions, Kind, LoadOptions, Predictor
from regraft.tasks.loss import LossSettings, UserLoss
from regraft.tasks.recipe import Recipe
from regraft.tasks.task import NO_DROPOUT, Companion, Found, RunData, Start, Task, TrainingSet
from regraft.training.objective import LastPart, Lazy, Objective, Shown, Stream, Update, in_parts, summed
from regraft.training.settings import TrainSettings
