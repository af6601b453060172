"""DeepSpeed: a directory for each tag, and the file `latest` beside them."""
