"""The state of a DeepSpeed engine: one directory, its tag, wherever in a save it lies."""
