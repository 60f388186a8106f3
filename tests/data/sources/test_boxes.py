"""Bounding boxes in a table."""

import numpy as np
import pytest
from PIL import Image

from clbench import UserError
from clbench.data.images import MISSING, UNREADABLE
from clbench.data.images.cropped_store import get_source_name
from clbench.data.sources import user_file
from clbench.data.triplets import assign_split_by_hash

BOX_HEADER = "bbox_x,bbox_y,bbox_w,bbox_h"
PIXELS = np.random.default_rng(0).integers(256, size=(8, 16, 3), dtype="uint8")


def load_table(root, header, *rows):
    Image.fromarray(PIXELS).save(root / "0.png")
    (root / "table.csv").write_text("\n".join([f"task,image,{header}", *(f"figures,{row}" for row in rows)]))
    return user_file.load(root / "table.csv", None)


def load_triplets(root, *boxes, header=BOX_HEADER):
    benchmark = load_table(root, f"positive,negative,split,{header}", *(f"0.png,a,b,test,{box}" for box in boxes))
    return benchmark.images, [row.image for row in benchmark.tasks["figures"]["test"]]


def test_rows_have_distinct_crops_and_digests(tmp_path):
    images, names = load_triplets(tmp_path, "0,0,8,8", "8,1,6,4", ",,,")
    for name, expected_pixels in zip(names, [PIXELS[:, :8], PIXELS[1:5, 8:14], PIXELS], strict=True):
        assert np.array_equal(images.open(name), expected_pixels)
    assert len(set(images.digests(names).values()) - {MISSING, UNREADABLE}) == 3


@pytest.mark.parametrize("box", [(1.4, 0.6, 7.4, 3.2), (-1, 2, 8, 7)])
def test_fractional_and_overhanging_boxes_are_cropped_as_in_aro(tmp_path, box):
    images, (name,) = load_triplets(tmp_path, ",".join(map(str, box)))
    x, y, width, height = box
    assert np.array_equal(images.open(name), Image.fromarray(PIXELS).crop((x, y, x + width, y + height)))


def test_mostly_out_of_bounds_box_is_unreadable(tmp_path):
    images, (name,) = load_triplets(tmp_path, "12,0,16,8")
    assert list(images.digests([name, "absent.png#xywh=0,0,1,1"]).values()) == [UNREADABLE, MISSING]
    with pytest.raises(ValueError, match="outside the image of 16 x 8"):
        images.open(name)


def test_crops_of_one_image_may_have_different_labels_and_share_its_split(tmp_path):
    rows = [f"{index}.png,{label},{x},0,8,8" for index in range(30) for x, label in ((0, "circle"), (8, "star"))]
    splits = load_table(tmp_path, f"label,{BOX_HEADER}", *rows).tasks["figures"]
    assert sum(map(len, splits.values())) == 60
    for split, samples in splits.items():
        assert {assign_split_by_hash(get_source_name(sample.image)) for sample in samples} == {split}


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ("0,0,,8", "row 2: bbox_w is ''"),
        ("0,0,50%,8", "bbox_w is '50%'"),
        ('"1,024",0,8,8', "bbox_x is '1,024'"),
        ("0,0,0,8", "at most one pixel"),
        ("0.1,0.1,0.5,0.9", "not fractions"),
        ("0,0,1,1", "not fractions"),
    ],
)
def test_invalid_box_is_rejected(tmp_path, box, message):
    with pytest.raises(UserError, match=message):
        load_triplets(tmp_path, box)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        *[
            (header, "0,0,8,8")
            for header in (
                "xmin,ymin,xmax,ymax",
                "x1,y1,x2,y2",
                "x,y,w,h",
                "x,y,width,height",
                "left,top,right,bottom",
                "x_center,y_center,width,height",
                "Roi.X1,Roi.Y1,Roi.X2,Roi.Y2",
                "bbox_x,bbox_y,bbox_width,bbox_height",
                "bbox_0,bbox_1,bbox_2,bbox_3",
            )
        ],
        ("bbox_x,bbox_y,bbox_w", "0,0,8"),
        ("bbox", '"[0, 0, 8, 8]"'),
        ("bounding box", "0 0 8 8"),
    ],
)
def test_other_box_conventions_are_rejected(tmp_path, header, cells):
    with pytest.raises(UserError, match=f"would be ignored.*{BOX_HEADER}"):
        load_triplets(tmp_path, cells, header=header)


@pytest.mark.parametrize(
    ("header", "cells"), [("width,height", "16,8"), ("x,y", "1,2"), ("crop,box", "wheat,12"), ("x1,y1,x2,y2", ",,,")]
)
def test_columns_that_are_not_boxes_are_ignored(tmp_path, header, cells):
    assert load_triplets(tmp_path, cells, header=header)[1] == ["0.png"]
