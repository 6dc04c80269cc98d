"""The short names of backbones, and the commits at which their weights were tested."""

SHORT_NAMES = {
    "fast": "timm/resnet18.a1_in1k",
    "accurate": "facebook/dinov2-small",
    "best": "google/siglip-base-patch16-224",
}

PINNED_REVISIONS = {
    SHORT_NAMES["fast"]: "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    SHORT_NAMES["accurate"]: "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    SHORT_NAMES["best"]: "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
}

WHOLE_FRAME = {"crop_fraction": 1.0, "keep_aspect_ratio": False}
"""What a short name changes in the preprocessing. DINOv2's own crop sees half of a wide photo."""
