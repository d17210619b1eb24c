"""PyTorch Lightning and Hydra recipes for vision."""

import lazy_loader

__version__ = "0.3.0"

# The public names, in __init__.pyi, are imported on first use, so that `--help` and checking a config need no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
