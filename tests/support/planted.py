"""A harmless `_target_` that tells whether it was built."""

calls = []


class Tripwire:
    def __init__(self, *arguments, **keywords):
        calls.append((arguments, keywords))
