"""Written by scripts/generate_proto.py from proto/. Do not edit."""
