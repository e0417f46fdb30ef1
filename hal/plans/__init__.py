"""The contract between hal and its backends: frozen data that a backend receives, and the protocols it implements."""
