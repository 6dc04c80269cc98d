"""The one road from images to features: decoding, the backbone, and the cache on disk."""
