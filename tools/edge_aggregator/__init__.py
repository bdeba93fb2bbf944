"""The service that sums a fleet's masked updates, and the owner's commands for it."""
