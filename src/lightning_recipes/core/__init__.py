"""The parts that a task is made of: Task, TaskModule, TaskDataModule and Predictor."""
