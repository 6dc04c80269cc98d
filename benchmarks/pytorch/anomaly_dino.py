"""AnomalyDINO (Damm et al., WACV 2025) in PyTorch, at the default settings of its authors' program.

Those are DINOv2-small with a shorter side of 448 pixels, each good image at eight angles, and the mean of the largest
1% of the distances. They mask the background of the products in `MASKED`. The network here is Transformers',
and the exact search is a matrix product, where they call FAISS.
"""

import cv2
import numpy as np
import scipy.ndimage
import torch
import transformers
from PIL import Image
from sklearn.decomposition import PCA

SIDE, PATCH = 448, 14
ANGLES = range(0, 360, 45)
MASKED = ("capsule", "hazelnut", "pill", "screw", "toothbrush")
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


class AnomalyDINO:
    def __init__(self, product: str) -> None:
        self.network = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small").eval()
        self.is_masked = any(name in product for name in MASKED)

    @torch.inference_mode()
    def patches(self, image: Image.Image) -> torch.Tensor:
        """Returns the last tokens [H, W, C]."""
        width, height = (SIDE * side // min(image.size) for side in image.size)
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC), np.float32) / 255
        pixels = (pixels[: height - height % PATCH, : width - width % PATCH] - MEAN) / DEVIATION
        tokens = self.network(torch.from_numpy(pixels).permute(2, 0, 1)[None]).last_hidden_state
        return tokens[0, 1:].reshape(height // PATCH, width // PATCH, -1)

    def bank(self, image: Image.Image) -> torch.Tensor:
        """Returns the unit patches [M, C] of a good image at every angle."""
        turns = [cv2.getRotationMatrix2D((image.width / 2, image.height / 2), angle, 1) for angle in ANGLES]
        views = [cv2.warpAffine(np.asarray(image), turn, image.size, borderMode=cv2.BORDER_DEFAULT) for turn in turns]
        tokens = torch.cat([self.patches(Image.fromarray(view)).flatten(0, 1) for view in views])
        return torch.nn.functional.normalize(tokens)

    def distances(self, patches: torch.Tensor, bank: torch.Tensor) -> np.ndarray:
        """Returns each patch's cosine distance [H, W] from the bank, or 0 if it is masked."""
        is_kept = foreground(patches.numpy()) if self.is_masked else np.ones(patches.shape[:2], bool)
        rows, found = torch.nn.functional.normalize(patches[torch.from_numpy(is_kept)]), np.zeros(is_kept.shape, "f4")
        found[is_kept] = 1 - torch.stack([(rows @ part.T).amax(1) for part in bank.split(2048)]).amax(0).numpy()
        return found


def foreground(patches: np.ndarray) -> np.ndarray:
    """Keeps the patches far along the first principal component, on the side that fills more of the middle."""
    height, width, channels = patches.shape
    component = PCA(1, svd_solver="randomized", random_state=0).fit_transform(patches.reshape(-1, channels))
    component = component.reshape(height, width)
    middle = component[int(0.2 * height) : int(0.8 * height), int(0.2 * width) : int(0.8 * width)]
    is_part = (component if np.mean(middle > 10) > 0.35 else -component) > 10
    square = np.ones((3, 3), np.uint8)
    return cv2.morphologyEx(cv2.dilate(is_part.astype(np.uint8), square), cv2.MORPH_CLOSE, square).astype(bool)


def image_score(distances: np.ndarray) -> float:
    return float(np.sort(distances, axis=None)[-max(1, distances.size // 100) :].mean())


def pixel_map(distances: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return scipy.ndimage.gaussian_filter(cv2.resize(distances, size), 4)
