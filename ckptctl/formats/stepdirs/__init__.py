"""What the trainers that save one directory per step have in common."""
