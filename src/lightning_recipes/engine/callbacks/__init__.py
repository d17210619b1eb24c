"""The callbacks of a run, whose module is always a TaskModule."""
