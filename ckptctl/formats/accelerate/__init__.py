"""Hugging Face Accelerate: the directories that `save_state` writes."""
