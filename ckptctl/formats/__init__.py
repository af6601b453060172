"""Each trainer's files to the model and back."""
