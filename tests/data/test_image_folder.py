"""`ImageFolder` gives what `read_images` does, through workers and a cache."""

import struct

import numpy as np
import pytest

import minidl as md
from minidl import costs, data, modules as nn, optim
from minidl.data import images

Image = pytest.importorskip("PIL.Image")


@pytest.fixture
def folder(tmp_path):
    generator = np.random.default_rng(0)
    for number in range(70):
        (place := tmp_path / "photos" / ["cat", "dög"][number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(256, size=(8 + number % 3, 9, 3), dtype="uint8")).save(
            place / f"{number}.png"
        )
    return tmp_path / "photos"


def read(source):
    return md.Trainer(nn.Identity()).predict(source, batch_size=16)


@pytest.mark.parametrize("workers", [0, 2])
def test_it_equals_read_images(folder, workers):
    source, wanted = data.ImageFolder(folder, workers=workers), data.read_images(folder)
    np.testing.assert_array_equal(read(source), wanted.x)
    np.testing.assert_array_equal(read(source.subset(source.labels == 1)), wanted.x[35:])
    assert (source.classes, source.labels.tolist(), source[-1][1]) == (wanted.classes, wanted.y.tolist(), 1)


def test_the_cache_serves_until_it_is_damaged_or_an_image_changes(folder, tmp_path, monkeypatch):
    def again():
        return read(data.ImageFolder(folder, 8, cache=tmp_path / "cache", workers=0))

    wanted, decoded, attempt = again(), [], images.attempt
    monkeypatch.setattr(images, "attempt", lambda job: decoded.append(job) or attempt(job))
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(b"damage" + file.read_bytes()[6:-1])
    np.testing.assert_array_equal(again(), wanted)
    assert len(decoded) == 2
    Image.new("RGB", (8, 8)).save(folder / "cat" / "0.png")
    assert not again()[0].any()


def test_an_unreadable_file_is_named_or_skipped(folder):
    (broken := folder / "cat" / "10.png").write_bytes(broken.read_bytes()[:80])
    with pytest.raises(ValueError, match="Cannot read the image .*10.png"):
        read(data.ImageFolder(folder, workers=1))
    with pytest.warns(UserWarning, match="10.png"):
        source = data.ImageFolder(folder, 8, workers=0, skip_unreadable=True)
    assert source.skipped == [broken]
    broken.unlink()
    np.testing.assert_array_equal(read(source), data.read_images(folder, 8).x)


def test_a_large_photo_with_a_mistyped_tag_is_turned_upright(tmp_path):
    upright = Image.linear_gradient("L").resize((300, 400))
    # The orientation 6, and a resolution that is text.
    exif = b"Exif\0\0II*\0" + struct.pack("<IH HHII HHI4s I", 8, 2, 274, 3, 1, 6, 282, 2, 4, b"72", 0)
    (tmp_path / "cat").mkdir()
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "cat" / "0.jpg", exif=exif)
    pixels, _ = data.ImageFolder(tmp_path, (16, 12), 1, workers=0)[0]
    np.testing.assert_allclose(pixels[0], upright.resize((12, 16), Image.Resampling.BILINEAR), atol=3)


def test_a_run_resumes_inside_an_epoch_bit_for_bit(device, folder, tmp_path):
    class Stop:
        def on_step_end(self, trainer):
            if trainer.step == 7:
                trainer.stop()

    def fit(**options):
        md.seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
        trainer = md.Trainer(model, costs.CrossEntropy(), optim.Adam(model.parameters()), metrics=["auc"])
        history = trainer.fit(source, epochs=2, batch_size=16, augment=augment, sampler=data.PK(8), **options)
        return history, model[1].weight.tolist()

    source, augment = data.ImageFolder(folder, 8, workers=1), data.Augment(1 / 255, crop=(0.5, 1), hue=0.1, mixup=0.4)
    fit(checkpoint=tmp_path / "run.h5", callbacks=[Stop()])
    assert fit(checkpoint=tmp_path / "run.h5", resume=True) == fit()


@pytest.mark.parametrize(
    ("stored", "wanted"), [({"2": 200}, [200]), ({"10": 200}, [200]), ({"0": 200, "10": 51400}, [1, 200])]
)
def test_the_scale_of_deep_images_does_not_depend_on_which_are_measured(folder, stored, wanted):
    for name, value in stored.items():
        Image.fromarray(np.full((9, 9), value, "uint16")).save(folder / "cat" / f"{name}.png")
    source = data.ImageFolder(folder, 8, workers=0, skip_unreadable=True)
    found = {source.path(row).stem: pixels.max() for row, pixels in enumerate(read(source))}
    assert [found[name] for name in stored] == wanted
    np.testing.assert_array_equal(read(source), data.read_images(folder, 8).x)
