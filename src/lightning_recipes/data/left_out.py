"""An account of the files that listing passes over, so that none is left out in silence."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import islice

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import format_truncated
from lightning_recipes.data.decoding import is_image

_UNREAD_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jxl jp2 j2k dcm dicom nii nii.gz exr hdr psd svg tga ico fits npy pdf dng cr2 cr3 nef arw orf raf "  # noqa: SIM905
    "rw2 svs mp4 mov avi mkv webm".split()
)
_LITTER = ("thumbs.db", "desktop.ini")
_ANNOTATIONS = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".xmp", ".yaml", ".mat", ".md", "license", "readme")
_MOST_SNIFFED = 10_000


@dataclass
class LeftOut:
    files: dict[str, None] = field(default_factory=dict)
    """Those that lie among images and are not named as images, in order."""
    links: dict[str, str] = field(default_factory=dict)
    """Links and special files, each with why it is not followed."""

    def report(self, expects_annotations: bool = False) -> list[str]:
        """Say in notes what is harmless, and return a line for each kind of file that may be a lost image."""
        files = [path for path in self.files if not (expects_annotations and path.lower().endswith(_ANNOTATIONS))]
        unread = [path for path in files if path.lower().endswith(_UNREAD_SUFFIXES)]
        others = [path for path in files if not path.lower().endswith(_UNREAD_SUFFIXES)]
        unknown = (path for path in others if not path.lower().endswith(_ANNOTATIONS))
        misnamed = dict.fromkeys(filter(is_image, islice(unknown, _MOST_SNIFFED)))
        if others := [path for path in others if path not in misnamed]:
            say(f"Note     Left out {len(others):,} file(s) that are not images: {format_truncated(others, 3)}.")
        if self.links:
            say(f"Note     Left out {format_truncated([f'{path} ({why})' for path, why in self.links.items()], 3)}.")
        kinds = (
            (unread, "in a format that is not read", "Convert them to JPEG or PNG."),
            (list(misnamed), "that are images without an image's extension", "Add .jpg or .png to their names."),
        )
        return [
            f"{len(paths):,} file(s) {what} are left out: {format_truncated(paths, 3)}. {fix}"
            for paths, what, fix in kinds
            if paths
        ]


_account: ContextVar[LeftOut | None] = ContextVar("left_out", default=None)


@contextmanager
def keeping_account() -> Iterator[LeftOut]:
    """Collect what any listing inside the block passes over. A folder that is listed twice counts once."""
    account = LeftOut()
    token = _account.set(account)
    try:
        yield account
    finally:
        _account.reset(token)


def note_file(entry: os.DirEntry[str]) -> None:
    if (account := _account.get()) and entry.name.lower() not in _LITTER:
        account.files[entry.path] = None


def note_link(entry: os.DirEntry[str], why: str) -> None:
    if account := _account.get():
        account.links[entry.path] = why
