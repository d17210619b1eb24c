"""Data sets that are kept in shards or databases. `base.py` says what a format supplies."""
