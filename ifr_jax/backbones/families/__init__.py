"""Families of weights files: each turns a config and tensor names into a network, and registers itself."""
