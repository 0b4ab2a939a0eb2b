"""Decides whether two tensors are equal, by evaluating both on the same inputs."""
