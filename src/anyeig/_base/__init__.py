"""What every solver stands on: the protocol of a backend, operands, and errors."""
