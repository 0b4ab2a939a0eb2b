"""Composes the steps between stages into what each node inherits from the first."""
