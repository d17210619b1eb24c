"""Data sets that are kept in shards or databases. `index.py` says what a format supplies."""
