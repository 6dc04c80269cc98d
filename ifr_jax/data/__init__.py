"""Datasets and their sources, the decoding of images, the episode sampler, and augmentation."""
