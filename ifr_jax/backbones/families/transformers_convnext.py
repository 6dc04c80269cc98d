"""ConvNeXt and ConvNeXt V2 as the `transformers` library saves them."""

CONVNEXT_PROCESSOR = {
    "size": {"shortest_edge": 384},
    "crop_pct": 224 / 256,
    "resample": 3,
    "image_mean": (0.5,) * 3,
    "image_std": (0.5,) * 3,
}
"""What ConvNeXt's image processor does where its config is silent."""
