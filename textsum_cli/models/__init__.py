"""Architectures and their shared parts."""
