"""Frames as a video file: an animated image by Pillow, or anything else by ffmpeg."""

import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from millpond_actor.vectors.info import Array
from millpond_core.errors import ConfigError, MillpondError

TICKS_A_SECOND = 25
_IMAGES = (".gif", ".webp")
_VIDEOS = (".mp4", ".webm", ".mkv", ".mov")


def check_target(path: Path) -> None:
    if path.suffix.lower() not in (*_IMAGES, *_VIDEOS):
        raise ConfigError(f"--video must end in one of {', '.join((*_IMAGES, *_VIDEOS))}: {path}")
    if path.suffix.lower() in _VIDEOS and not shutil.which("ffmpeg"):
        raise ConfigError(f"a {path.suffix} video needs the program ffmpeg; a .gif does not")
    if not path.parent.is_dir():
        raise ConfigError(f"cannot save {path}: there is no folder {path.parent}")


def save_video(path: Path, frames: Sequence[Array], ticks: Sequence[int]) -> None:
    """Each frame stays for its ticks."""
    try:
        if path.suffix.lower() in _IMAGES:
            first, *rest = map(Image.fromarray, frames)
            durations = [min(1000 * count // TICKS_A_SECOND, 60_000) for count in ticks]
            first.save(path, save_all=True, append_images=rest, duration=durations, loop=0)
        else:
            _encode(path, frames, ticks)
    except OSError as error:
        raise MillpondError(f"cannot save {path}: {error}") from None


def _encode(path: Path, frames: Sequence[Array], ticks: Sequence[int]) -> None:
    height, width, _ = frames[0].shape
    command = (
        f"ffmpeg -y -loglevel error -f rawvideo -pix_fmt rgb24 -s {width}x{height} "
        f"-r {TICKS_A_SECOND} -i - -vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -pix_fmt yuv420p"
    )
    with subprocess.Popen([*command.split(), path.resolve()], stdin=subprocess.PIPE) as encoder:
        assert encoder.stdin
        for frame, count in zip(frames, ticks, strict=True):
            for _ in range(count):
                encoder.stdin.write(frame.tobytes())
    if encoder.returncode:
        raise OSError(f"ffmpeg exited with {encoder.returncode}")
