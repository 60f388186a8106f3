"""The base class of the predictors that `load_run` returns."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image, ImageOps

from clbench.data.images import ImageArrays, ImageFolder
from clbench.data.loading.collation import Collator
from clbench.errors import UserError
from clbench.models.backbone import Backbone
from clbench.models.inputs import Batch
from clbench.results.record import RunRecord

AnyImage = str | Path | Image.Image


class Predictor:
    """A run's trained model. `model` starts on the CPU, and computes on any device that it is moved to."""

    #: The Jinja template of the model card's code, which predicts with transformers and peft alone.
    scoring_template: ClassVar[Path | None] = None

    def __init__(self, model: Backbone, record: RunRecord) -> None:
        self.model = model
        self.record = record

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def build_batch(self, image: AnyImage, texts: list[str], shares_captions: bool = False) -> Batch:
        """Returns a batch of one image on `device`, preprocessed as for the run's evaluation."""
        model = self.model
        arrays = {}
        if model.image_size is not None:
            try:
                arrays["image"] = np.asarray(_read_image(image))
            except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
                raise UserError(f"Cannot read the image {image} ({error}). Check the path and the file.") from None
        collator = Collator(ImageArrays(arrays), model.tokenizer, model.image_size, resize_fn=model.fit_image)
        rows = [["image", *texts]]
        batch = collator.collate_with_shared_captions(rows, texts) if shares_captions else collator(rows)
        return batch.to(self.device)

    def compute_export_error(self, functions: dict[str, Any], image_path: Path) -> float:
        """Returns the largest difference between its outputs and those of the `functions` of `scoring_template`."""
        raise NotImplementedError


def _read_image(image: AnyImage) -> Image.Image:
    if not isinstance(image, Image.Image):
        return ImageFolder(Path()).open(str(image))
    # The round trip through a file applies the same RGB conversion as in the run.
    with TemporaryDirectory() as directory:
        ImageOps.exif_transpose(image).save(Path(directory, "image.tiff"), compression="raw")
        return ImageFolder(Path(directory)).open("image.tiff")
