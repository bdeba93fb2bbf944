"""Private federated learning: what cameras and the aggregator compute, and how they talk."""
