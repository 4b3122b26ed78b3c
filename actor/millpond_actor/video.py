"""Saves frames as a video. Pillow writes animated images, and ffmpeg the other formats."""

import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from millpond_core.data.arrays import Array
from millpond_core.errors import ConfigError, MillpondError

_TICKS_PER_SECOND = 25
_LONGEST_FRAME_MS = 60_000
_IMAGES = (".gif", ".webp")
_VIDEOS = (".mp4", ".webm", ".mkv", ".mov")


def check_target(path: Path) -> None:
    """Raises a `ConfigError` if a video could not be saved there, before any frame is made."""
    if path.suffix.lower() not in (*_IMAGES, *_VIDEOS):
        raise ConfigError(f"--video must end in one of {', '.join((*_IMAGES, *_VIDEOS))}: {path}")
    if path.suffix.lower() in _VIDEOS and not shutil.which("ffmpeg"):
        raise ConfigError(f"a {path.suffix} video needs the program ffmpeg; a .gif does not")
    if not path.parent.is_dir():
        raise ConfigError(f"cannot save {path}: there is no folder {path.parent}")


def save_video(path: Path, frames: Sequence[Array], ticks: Sequence[int]) -> None:
    """Saves [height, width, 3] frames, each of which is shown for its number of ticks."""
    try:
        if path.suffix.lower() in _IMAGES:
            first, *rest = map(Image.fromarray, frames)
            durations = [min(1000 * n // _TICKS_PER_SECOND, _LONGEST_FRAME_MS) for n in ticks]
            first.save(path, save_all=True, append_images=rest, duration=durations, loop=0)
        else:
            _save_with_ffmpeg(path, frames, ticks)
    except OSError as error:
        raise MillpondError(f"cannot save {path}: {error}") from None


def _save_with_ffmpeg(path: Path, frames: Sequence[Array], ticks: Sequence[int]) -> None:
    height, width, _ = frames[0].shape
    command = (
        f"ffmpeg -y -loglevel error -f rawvideo -pix_fmt rgb24 -s {width}x{height} "
        f"-r {_TICKS_PER_SECOND} -i - -vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -pix_fmt yuv420p"
    )
    with subprocess.Popen([*command.split(), path.resolve()], stdin=subprocess.PIPE) as encoder:
        assert encoder.stdin
        for frame, count in zip(frames, ticks, strict=True):
            for _ in range(count):
                encoder.stdin.write(frame.tobytes())
    if encoder.returncode:
        raise OSError(f"ffmpeg exited with {encoder.returncode}")
