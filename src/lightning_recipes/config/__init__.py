"""Turns a recipe and overrides into a checked config.

`compose.py` is the path: Hydra finds and orders the files (`hydra_loader.py`), we merge them and the overrides
(`merge.py`), and the schema and `checks.py` check the result once its `${…}` are resolved.
"""
