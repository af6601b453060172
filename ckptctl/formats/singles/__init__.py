"""What the trainers have in common whose saves are files, and not directories."""
