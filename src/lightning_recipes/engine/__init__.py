"""The code around Lightning's Trainer: devices, launching, the run folder, logs and opening a model."""
