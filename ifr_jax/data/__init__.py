"""Image decoding, sources, the episode sampler and augmentation."""
