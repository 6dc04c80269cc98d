"""Paths and files, on a disk or in a bucket."""
