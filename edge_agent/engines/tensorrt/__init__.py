"""The GPU engine. Only `worker.py`, in a child process, imports TensorRT."""
