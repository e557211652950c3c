import io
import struct
import zlib

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from groupmesh.config.vision import Vision
from groupmesh.media.marks import Mark, as_text, marks_in, pieces
from groupmesh.media.store import MediaStore
from tests.support.vision import film, noise, saved

RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (100, 100, 100)


@pytest.fixture
def store(tmp_path):
    return MediaStore(tmp_path / "media")


def shown(store, content):
    (image,), shape = store.frames(mark := store.add_image(content))
    assert image.mode == "RGB" and store.shape(mark) == shape
    assert image.size == (shape.width, shape.height)
    return image


def filled(mode, colour):
    return Image.new(mode, (16, 16), colour)


def with_palette():
    image = filled("P", 0)
    image.putpalette([0, 0, 0])
    return image


PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
LOOKS = {
    "grey": (saved(filled("L", 100)), GREY),
    "16 bits": (saved(filled("I;16", 100 * 257)), GREY),
    "one bit": (saved(filled("1", 1)), WHITE),
    "CMYK": (saved(filled("CMYK", (0, 255, 255, 0)), "JPEG"), RED),
    "clear": (saved(filled("RGBA", (0, 0, 0, 0))), WHITE),
    "half clear": (saved(filled("LA", (0, 155))), GREY),
    "clear in a palette": (saved(with_palette(), "GIF", transparency=0), WHITE),
    "one clear colour": (saved(filled("RGB", RED), transparency=RED), WHITE),
    "a profile": (saved(filled("RGB", RED), "WEBP", icc_profile=PROFILE), RED),
    "a bad profile": (saved(filled("RGB", RED), "JPEG", icc_profile=b"no"), RED),
    "from Pillow": (filled("RGBA", (0, 0, 0, 0)), WHITE),
}


@pytest.mark.parametrize("name", LOOKS)
def test_colours_are_those_that_a_viewer_shows(store, name):
    content, colour = LOOKS[name]
    assert shown(store, content).getpixel((8, 8)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "turn"), [(1, 0), (3, 180), (6, 90), (8, 270)])
def test_a_rotated_photo_is_upright(store, format, orientation, turn):
    upright = Image.new("RGB", (64, 32), WHITE)
    upright.paste(RED, (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = shown(store, saved(upright.rotate(turn, expand=True), format, exif=exif))
    assert image.size == (64, 32) and image.getpixel((4, 4)) == pytest.approx(RED, abs=8)


def test_a_picture_is_stored_once(store):
    assert store.add_image(saved(noise(1))) == store.add_image(saved(noise(1)))
    assert store.add_image(noise(2)) == store.add_image(noise(2).convert("RGBA"))
    assert len(list(store.folder.iterdir())) == 2


def claiming(width, height):
    """A header with no pixels behind it."""
    png = saved(filled("L", 0))
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1", "not an image"),
        (saved(noise(1))[:2000], "damaged"),
        (saved(noise(1), "JPEG")[:1200], "damaged"),
        (claiming(8193, 8192), "limit of 67,108,864 pixels"),
        (claiming(10**5, 10**5), "limit of 67,108,864 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_and_not_kept(store, content, problem):
    with pytest.raises(ValueError, match=problem):
        store.add_image(content)
    assert not store.folder.exists()


@pytest.mark.parametrize(
    ("format", "codec"), [("mp4", "mpeg4"), ("matroska", "mpeg4"), ("avi", "mpeg4")]
)
@pytest.mark.parametrize(
    ("rate", "most", "kept"), [(10, 16, range(0, 60, 5)), (1, 4, range(0, 60, 15))]
)
def test_a_video_is_sampled_evenly(store, format, codec, rate, most, kept):
    frames = [Image.new("RGB", (64, 48), (4 * n,) * 3) for n in range(60)]
    mark = store.add_video(film(frames, rate, format, codec), Vision(video_frames=most))
    found, shape = store.frames(mark)
    assert [np.mean(frame) / 4 for frame in found] == pytest.approx(list(kept), abs=1)
    assert (shape.width, shape.height) == (64, 48)
    assert shape.fps == pytest.approx(len(kept) / (60 / rate))


def test_a_video_that_was_filmed_on_its_side_is_upright(store):
    frame = Image.new("RGB", (64, 32), WHITE)
    frame.paste(RED, (0, 0, 16, 16))
    content = bytearray(film([frame] * 3))
    # The track's matrix, as a phone writes it for a quarter turn clockwise.
    matrix = content.index(b"tkhd") + 44
    content[matrix : matrix + 20] = struct.pack(">5i", 0, 2**16, 0, -(2**16), 0)
    (image,), _ = store.frames(store.add_video(bytes(content), Vision()))
    assert image.size == (32, 64) and image.getpixel((28, 4)) == pytest.approx(RED, abs=12)


def test_frames_are_scaled_down_and_may_be_given_one_by_one(store):
    settings = Vision(max_pixels=1024, video_frames=2)
    shape = store.shape(store.add_video([noise(0, 64, 64), saved(noise(1))] * 4, settings))
    assert (shape.width, shape.height, shape.frames, shape.fps) == (32, 32, 2, 0.5)


def silence():
    with av.open(file := io.BytesIO(), "w", format="matroska") as container:
        stream = container.add_stream("pcm_s16le", rate=8000, layout="mono")
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 80), np.int16), layout="mono")
        sound.sample_rate = 8000
        container.mux(stream.encode(sound))
    return file.getvalue()


def test_what_is_not_a_whole_video_is_refused(store, tmp_path):
    whole = film([noise(n) for n in range(40)])
    (tmp_path / "other.mp4").write_bytes(whole)
    playlist = f"ffconcat version 1.0\nfile {tmp_path}/other.mp4\n".encode()
    cut = film([noise(n) for n in range(40)], format="matroska")
    for content in (b"", b"text", whole[:3000], cut[: len(cut) // 3], playlist, silence()):
        with pytest.raises(ValueError, match="video"):
            store.add_video(content, Vision())


MARKS = st.builds(Mark, st.sampled_from(["image", "video"]), st.just("a" * 64))


@settings(derandomize=True)
@given(st.lists(MARKS | st.sampled_from(["<", "image:", "a" * 64, ">", "<image>", "x"])))
def test_pieces_make_up_the_text_and_text_has_no_marks(parts):
    text = "".join(map(str, parts))
    assert "".join(map(str, pieces(text))) == text
    assert len(marks_in(text)) >= sum(isinstance(part, Mark) for part in parts)
    assert not marks_in(as_text(text)) and as_text(text).replace("\u200b", "") == text
