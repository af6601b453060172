"""Real object stores on loopback."""
