"""Writes small datasets in the layouts that users supply."""

import io
import json

import pyarrow
import pyarrow.parquet
from PIL import Image

IMAGE_TYPE = pyarrow.struct([("bytes", pyarrow.binary()), ("path", pyarrow.string())])


def write_files(root, files):
    """`files` maps relative paths to text or bytes."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def encode_image(color, size=(4, 4)):
    buffer = io.BytesIO()
    Image.new("RGB", size, color).save(buffer, format="PNG")
    return buffer.getvalue()


def write_parquet(path, columns, class_labels=None, **options):
    """Writes `columns` as `datasets` does. Cells of `img` and `image` are red channel values, bytes or structs."""
    arrays = dict(columns)
    features = {name: {"names": names, "_type": "ClassLabel"} for name, names in (class_labels or {}).items()}
    for name in {"img", "image"}.intersection(columns):
        cells = [encode_image((cell, 0, 0)) if isinstance(cell, int) else cell for cell in columns[name]]
        cells = [{"bytes": cell, "path": None} if isinstance(cell, bytes) else cell for cell in cells]
        arrays[name] = pyarrow.array(cells, IMAGE_TYPE)
        features[name] = {"_type": "Image"}
    table = pyarrow.table(arrays, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path, **options)
    return path


def get_labels(benchmark, split):
    """Returns the labels in a split of the benchmark's only task."""
    (splits,) = benchmark.tasks.values()
    return [row.label for row in splits[split]]


def get_class_names(benchmark):
    (classes,) = benchmark.classes.values()
    return classes.names
