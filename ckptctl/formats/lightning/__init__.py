"""PyTorch Lightning: one `.ckpt` file for each save, which records its own step and scores."""
