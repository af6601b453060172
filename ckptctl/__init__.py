"""Audit, resume, prune and trace the checkpoints of training jobs."""

__version__ = "0.1.0"
