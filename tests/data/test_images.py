import json
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

import swat_tf
from swat_tf import data
from swat_tf.experiments.setup import for_testing, for_training
from swat_tf.storage.exports import METADATA_FILE
from swat_tf.storage.workspace import MANIFEST
from tests.data.writers import PIXELS, SCALED, assert_split


def write_images(folder, files):
    for name, pixels in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name)


def test_image_folders_keep_one_class_order(tmp_path):
    names = [
        "train/cat/a.png",
        "train/dog/a.PNG",
        "train/emu/deep/a.bmp",
        "test/emu/a.png",
        "test/.cache/a.png",
    ]
    write_images(tmp_path, dict(zip(names, PIXELS, strict=False)))
    (tmp_path / "train/cat/Thumbs.db").write_text("")
    (tmp_path / "train/cat/._a.png").write_text("")
    loaded = data.load(tmp_path)
    assert loaded.class_names == ("cat", "dog", "emu")
    assert_split(loaded.train, SCALED[:3], [0, 1, 2])
    assert_split(loaded.test, SCALED[3:4], [2])
    assert_split(data.load(tmp_path, test_only=True).test, SCALED[3:4], [2])
    assert_split(data.load(tmp_path / "test", class_names=["dog", "emu", "cat"]).evaluation, SCALED[3:4], [1])
    with pytest.raises(ValueError, match="'emu'"):
        data.load(tmp_path, class_names=["cat", "dog"])


def test_a_class_may_be_called_train(tmp_path):
    write_images(tmp_path, {"car/a.png": PIXELS[0], "train/a.png": PIXELS[1]})
    assert data.load(tmp_path).class_names == ("car", "train")


def test_mixed_sizes_and_colours(tmp_path):
    red = np.full((8, 8, 4), (255, 0, 0, 255), np.uint8)
    write_images(tmp_path, {"a/grey.png": PIXELS[0], "b/red.png": red})
    with pytest.raises(ValueError, match=r"grey.png is 5×4.*red.png is 8×8.*image_shape"):
        data.load(tmp_path)
    expected = np.stack([SCALED[0].repeat(3, axis=2), np.full((5, 4, 3), (1, 0, 0))])
    assert_split(data.load(tmp_path, image_shape=(5, 4)).train, expected, [0, 1])
    assert data.load(tmp_path, image_shape=(5, 4, 1)).input_shape == (5, 4, 1)


def test_large_image_files_keep_their_order_and_their_errors(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(12, 64, 64, 3), dtype=np.uint8)
    write_images(tmp_path, {f"a/{number:02}.png": image for number, image in enumerate(pixels)})
    assert_split(data.load(tmp_path).train, pixels / np.float32(255), np.zeros(12))
    (tmp_path / "a/07.png").write_bytes((tmp_path / "a/07.png").read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"07\.png can't be read"):
        data.load(tmp_path)


def test_bad_image_folders(tmp_path):
    with pytest.raises(ValueError, match="one subfolder per class"):
        data.load(tmp_path)
    write_images(tmp_path, {"a/deep.tif": PIXELS[0].astype(np.float32)})
    with pytest.raises(ValueError, match="32 bits"):
        data.load(tmp_path)
    (tmp_path / "a/deep.tif").unlink()
    write_images(tmp_path, {"a/deep.png": PIXELS[0]})
    with pytest.raises(ValueError, match="over the limit"):
        data.load(tmp_path, image_shape=(100_000, 100_000))
    (tmp_path / "a/deep.png").write_bytes((tmp_path / "a/deep.png").read_bytes()[:50])
    with pytest.raises(ValueError, match=r"deep\.png can't be read"):
        data.load(tmp_path)


def lay_out(root, folders):
    """One image in each folder. Its grey level is the folder's place in the list."""
    files = enumerate(folders.split())
    write_images(root, {f"{folder}/a.png": np.full((2, 2), place, np.uint8) for place, folder in files})


def read(root, **options):
    """Each part as `place:class`, and the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        loaded = data.load(root, **options)
    parts = [
        " ".join(f"{255 * x.mean():.0f}:{loaded.class_names[y]}" for x, y in zip(*part or (), strict=True))
        for part in (loaded.train, loaded.test)
    ]
    return *parts, " ".join(str(each.message) for each in caught).replace(str(root), "")


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("training_set", "test_set"),
        ("TrainingData", "TEST"),
        ("train2017", "val2017"),
        ("trainset", "dev"),
        ("train/images", "eval/images"),
        ("archive/pets/train", "archive/pets/valid"),
        ("train_test/train", "train_test/test"),
    ],
)
def test_parts_are_known_by_their_usual_names(tmp_path, train, test):
    lay_out(tmp_path, f"{train}/Cat {train}/dog {test}/DOG {test}/cat")
    (tmp_path / train / "empty").mkdir()
    (tmp_path / "README.txt").write_text("")
    assert read(tmp_path) == ("0:Cat 1:dog", "2:dog 3:Cat", "")
    assert data.load(tmp_path).class_names == ("Cat", "dog")
    assert read(tmp_path, class_names=["Dog", "cat"]) == ("0:cat 1:Dog", "2:Dog 3:cat", "")


@pytest.mark.parametrize(
    ("folders", "train", "test", "left_out"),
    [
        ("flowers/iris flowers/rose", "0:iris 1:rose", "", ""),
        ("bullet_train freight_train", "0:bullet_train 1:freight_train", "", ""),
        ("bullet_train car test_tube", "0:bullet_train 1:car 2:test_tube", "", ""),
        ("n1/images n2/images", "0:n1 1:n2", "", ""),
        ("train/A train/a test/a", "0:A 1:a", "2:a", ""),
        ("train/a train/b test/b/monday test/b/tuesday", "0:a 1:b", "2:b 3:b", ""),
        ("test/a test/b", "", "0:a 1:b", ""),
        ("train/a train/b test", "0:a 1:b", "", "/test:"),
        ("train/a train/b test/images val/b", "0:a 1:b", "3:b", "/test:"),
        ("train/a train/b test/a val/b", "0:a 1:b", "2:a", "/val:"),
        ("seg_train/a seg_train/b seg_test/a seg_pred/seg_pred", "0:a 1:b", "2:a", "/seg_pred:"),
        ("a/train/a a/train/b a/test/a", "0:a 1:b", "2:a", ""),
        ("train/car train/train test/car test/train", "0:car 1:train", "2:car 3:train", ""),
        ("train/a train/b train_more/a val/a test_old/a", "0:a 1:b", "3:a", "/test_old:"),
        ("Train/a Train/b Test Meta", "0:a 1:b", "", "/Meta:"),
        ("val/a val/b test/images", "", "0:a 1:b", "/test:"),
        ("fire/fire fire/none", "0:fire 1:none", "", ""),
        ("train/a train/b train", "0:a 1:b", "", "/train:"),
        ("train/a train/b test/a test/c", "0:a 1:b", "2:a 3:c", "no training images of c"),
    ],
)
def test_other_layouts_are_read_and_what_is_left_out_is_named(tmp_path, folders, train, test, left_out):
    lay_out(tmp_path, folders)
    *parts, warned = read(tmp_path)
    assert parts == [train, test] and left_out in warned and bool(left_out) == bool(warned)
    # `evaluate` gives the names that `train` found, and must find the same examples.
    names = sorted({example.split(":")[1] for example in f"{train} {test}".split()})
    assert read(tmp_path, class_names=names)[:2] == (train, test)


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (".", "It holds 1 .png file"),
        ("train test", "train of .* have no labels"),
        ("train test/a test/b", "train of .* have no labels"),
        ("train/images valid/images", "have no labels"),
        ("daisy rose flowers/daisy flowers/rose", "flowers repeats the classes"),
        ("set/train/a set/test/a preview", "If it is the data set"),
        ("train/steam train/diesel car", "train may be a part or a class"),
        ("train_1/a train_1/b train_2/a train_2/b", "several train folders"),
        ("cat/train cat/test dog/train dog/test", "put the parts on top"),
        ("old/cat old/dog new/cat new/dog", "may be new, old, or the cat, dog"),
        ("train/cat train/dog test/cats test/dogs", "share no class"),
    ],
)
def test_an_unclear_layout_is_refused_with_its_cause(tmp_path, folders, cause):
    lay_out(tmp_path, folders)
    with pytest.raises(ValueError, match=cause):
        data.load(tmp_path)


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("car train/diesel train/steam", "0:car 1:train 2:train"),
        ("car/day car/night train/day train/night", "0:car 1:car 2:train 3:train"),
        ("train/car train/train pred", "0:car 1:train"),
        ("car/day car/night", "0:car 1:car"),
    ],
)
def test_class_names_settle_an_unclear_layout(tmp_path, folders, expected):
    lay_out(tmp_path, folders)
    assert read(tmp_path, class_names=["car", "train"])[:2] == (expected, "")


def test_every_file_is_read_or_counted(tmp_path):
    lay_out(tmp_path, "data/a elsewhere")
    grey = Image.new("L", (2, 2), 7)
    grey.save(tmp_path / "data/a/b.jfif", "JPEG")
    grey.save(tmp_path / "data/a/c.avif", quality=100)
    (tmp_path / "data/a/d.HEIC").write_bytes(b"")
    (tmp_path / "data/a/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/a/circle").symlink_to(tmp_path / "data")
    (tmp_path / "data/b").symlink_to(tmp_path / "elsewhere")
    train, _, warned = read(tmp_path / "data")
    assert train == "0:a 7:a 7:a 1:a 1:b" and "1 .heic file, such as /a/d.HEIC" in warned
    assert str(data.load(tmp_path / "data", image_shape=(2, 2, 1))) == "5 examples of 2×2×1 values: a 4, b 1."


def test_images_look_as_a_viewer_shows_them(tmp_path):
    write_images(tmp_path, {"a/deep.png": PIXELS[0].astype(np.uint16) * 257})
    turned = Image.Exif()
    turned[0x0112] = 6  # The viewer is to turn it clockwise.
    Image.fromarray(np.rot90(PIXELS[1])).save(tmp_path / "a/phone.png", exif=turned)
    Image.fromarray(np.dstack([0 * PIXELS[2], 255 - PIXELS[2]])).save(tmp_path / "a/see-through.png")
    assert_split(data.load(tmp_path).train, SCALED[:3], [0, 0, 0])


@pytest.mark.parametrize("suffix", ["jpg", "tif", "webp"])
def test_every_orientation_is_that_of_pillow(tmp_path, suffix):
    (tmp_path / "a").mkdir()
    for number in range(1, 9):
        (tags := Image.Exif())[0x0112] = number
        Image.fromarray(PIXELS[0, :4]).save(tmp_path / f"a/{number}.{suffix}", exif=tags)
    expected = [ImageOps.exif_transpose(Image.open(f)).convert("L") for f in sorted(tmp_path.glob("a/*"))]
    x, _ = data.load(tmp_path, image_shape=(4, 4, 1), pixel_range=(0, 255)).train
    assert np.array_equal(x[..., 0], expected) and len(np.unique(x, axis=0)) == 8


def test_images_that_lose_their_content_are_warned_of(tmp_path):
    white = np.dstack([np.full((5, 4), 255, np.uint8), PIXELS[0]])
    write_images(tmp_path, {"a/dim.png": PIXELS[0].astype(np.uint16) * 16, "a/icon.png": white})
    (tmp_path / "b").mkdir()
    (tmp_path / "b/photo.heif").write_bytes(b"")
    warned = read(tmp_path)[2]
    assert "12 bits" in warned and "all white" in warned and "1 .heif file" in warned


@pytest.fixture
def photos(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(12, 30, 23, 3), dtype=np.uint8)
    write_images(tmp_path / "photos", {f"{'ab'[n // 6]}/{n:02}.png": image for n, image in enumerate(pixels)})
    return tmp_path / "photos"


def classifier():
    return keras.Sequential([keras.Input((8, 9, 3)), keras.layers.Flatten(), keras.layers.Dense(2)])


def test_resizing_matches_keras(photos):
    ((x, y),) = keras.utils.image_dataset_from_directory(photos, image_size=(8, 9), shuffle=False)
    ours = data.load(photos, image_shape=(8, 9), pixel_range=(0, 255)).train
    assert np.abs(ours[0] - x).max() <= 0.5001 and np.array_equal(ours[1], y)


def test_what_was_stored_under_the_first_reading_keeps_it(photos, tmp_path):
    Image.new("RGBA", (30, 23)).save(photos / "a/00.png")
    files = sorted(photos.rglob("*.png"))
    first = np.stack([Image.open(f).convert("RGB").resize((9, 8), Image.Resampling.BILINEAR) for f in files])

    def has_first_reading(model):
        x, _ = for_testing(swat_tf.classifiers.load(model), str(photos))[0].evaluation
        return np.array_equal(np.rint(255 * np.asarray(x)), first)

    model = swat_tf.AdversarialModel(classifier(), 0.1)
    path = swat_tf.export(model, tmp_path / "old")
    assert not has_first_reading(model) and not has_first_reading(path)
    record = path / METADATA_FILE
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 1}))
    assert has_first_reading(path)

    old = swat_tf.AdversarialModel.from_config(model.get_config() | {"format_version": 1})
    old.prepare((8, 9, 3))
    old(tf.zeros((1, 8, 9, 3)))
    old.save(tmp_path / "again.keras")
    assert has_first_reading(swat_tf.export(tmp_path / "again.keras", tmp_path / "again"))

    manifest = {"format": "search", "format_version": 1, "identity": {}, "defaults": {}}
    (tmp_path / MANIFEST).write_text(json.dumps(manifest))
    job = for_training(data=str(photos), epsilon=0.1, image_shape=(8, 9), folder=tmp_path)
    assert has_first_reading(swat_tf.export(model, tmp_path / "resumed", details=job.details))
    rows = np.rint(255 * np.concatenate([job.data.train[0], job.data.test[0]]))
    assert sorted(map(bytes, rows.astype("uint8"))) == sorted(map(bytes, first))


def test_an_epoch_of_keras_s_older_loader_is_one_pass(photos):
    generator = tf.keras.preprocessing.image.ImageDataGenerator(rescale=1 / 256)
    flow = generator.flow_from_directory(photos, (8, 9), batch_size=5)
    model = swat_tf.AdversarialModel(classifier(), 0.1, method="natural")
    model.compile("sgd")
    model.fit(flow, epochs=2, validation_data=flow, verbose=0)
    assert model.optimizer.iterations.numpy() == 6
