"""The networks of re-identification that no library here builds, and other libraries' weight files."""
