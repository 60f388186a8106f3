"""Which rows a run selects from cropped and partly unlabeled datasets."""

import numpy as np
import pytest
from PIL import Image

from clbench import UserError
from clbench.data.filtering import row_filters
from clbench.data.sources import user_directory, user_file
from clbench.data.wild.files import read_wild_file
from clbench.objectives.registry import select_tasks
from clbench.settings import Settings
from clbench.tools.audit import audit_data
from dataset_files import write_parquet
from support import make_small_blip

CROP_TABLE = """task,image,positive,negative,bbox_x,bbox_y,bbox_w,bbox_h,split
figures,0.png,cat,dog,0,0,8,8,train
figures,1.png,cat,dog,0,0,8,8,train
figures,1.png,dog,cat,8,0,8,8,test
"""


@pytest.fixture
def crop_table(tmp_path):
    for index in range(2):
        pixels = np.random.default_rng(index).integers(256, size=(8, 16, 3), dtype="uint8")
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    (tmp_path / "table.csv").write_text(CROP_TABLE)
    return tmp_path / "table.csv"


def test_a_training_crop_of_a_test_image_is_a_leak(crop_table):
    selection = select_tasks(user_file.load(crop_table, None), Settings(), make_small_blip())
    assert [row.image for row in selection.tasks[0].train] == ["0.png#xywh=0,0,8,8"]
    assert selection.dropped_rows == {row_filters.TRAIN_LEAKED: 1}
    report = audit_data(None, [str(crop_table)])
    assert (report["training_rows_on_held_out_images"], report["near_duplicate_images"]) == (1, [])


def test_a_wild_table_is_cropped(crop_table):
    wild_file = read_wild_file(crop_table)
    assert wild_file.images.open(wild_file.rows[0].image).size == (8, 8)


def test_unlabeled_test_split_is_rejected_with_a_hint(tmp_path):
    for split, labels in {"validation": [0, 1], "test": [-1, -1]}.items():
        write_parquet(tmp_path / f"{split}.parquet", {"image": [1, 2], "label": labels}, {"label": ["cat", "dog"]})
    with pytest.raises(UserError, match=r"labels are -1 .* Set eval_split=validation"):
        select_tasks(user_directory.load(tmp_path, None), Settings(epochs=0), make_small_blip())
