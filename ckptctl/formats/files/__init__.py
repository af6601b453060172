"""Saves that a job names as it likes: files of PyTorch or Keras, and SavedModels."""
