import io
import os
import random
import tarfile
from pathlib import Path

import dsec
import pytest
from dsec import _archive

FILE, DIR, SYMLINK, LINK = tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


def tar(*entries: tuple[bytes, str, str]) -> io.BytesIO:
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for kind, name, text in entries:
            header = tarfile.TarInfo(name)
            header.type, header.mode = kind, 0o6777
            if kind == FILE:
                header.size = len(text)
            else:
                header.linkname = text
            archive.addfile(header, io.BytesIO(text.encode()))
    out.seek(0)
    return out


def make_target(parent: Path) -> Path:
    (parent / "target").mkdir(parents=True)
    (parent / "secret").write_text("secret")
    return parent / "target"


def assert_contained(target: Path) -> None:
    secret = target.parent / "secret"
    assert sorted(os.listdir(target.parent)) == ["secret", "target"]
    assert (secret.read_text(), secret.stat().st_nlink) == ("secret", 1)
    for folder, folders, files in os.walk(target):
        for path in (Path(folder, name) for name in folders + files):
            assert Path(os.path.realpath(path)).is_relative_to(target), path
            assert not path.lstat().st_mode & 0o6000


@pytest.mark.parametrize(
    "entries",
    [
        [(FILE, "../secret", "x")],
        [(FILE, "a/../../secret", "x")],
        [(FILE, "{parent}/secret", "x")],
        [(SYMLINK, "here", "."), (SYMLINK, "here/up", "..")],
        [(FILE, "d/f", "x"), (SYMLINK, "d", ".")],
    ],
)
def test_a_hostile_archive_is_refused(tmp_path, entries):
    target = make_target(tmp_path)
    with pytest.raises(dsec.InvalidArgument, match="unsafe archive"):
        _archive.unpack(tar(*((kind, name.format(parent=tmp_path), text) for kind, name, text in entries)), target)
    assert_contained(target)


def test_nothing_is_written_through_a_link_that_was_there(tmp_path):
    target = make_target(tmp_path)
    (target / "old").symlink_to("../secret")
    _archive.unpack(tar((FILE, "old", "new")), target)
    assert_contained(target)
    assert (target / "old").read_text() == "new"


def test_random_archives_stay_inside(tmp_path):
    rng = random.Random(1)

    def path(*parts: str) -> str:
        return "/".join(rng.choices(parts, k=rng.randint(1, 3)))

    unpacked = 0
    for case in range(500):
        target = make_target(tmp_path / str(case))
        kinds = rng.choices([FILE, DIR, SYMLINK, SYMLINK, LINK], k=rng.randint(1, 6))
        entries = [(kind, path("a", "b", "c", "secret"), path("a", "b", ".", "..", "..", "secret")) for kind in kinds]
        try:
            _archive.unpack(tar(*entries), target)
            unpacked += 1
        except dsec.InvalidArgument:
            pass
        assert_contained(target)
    assert unpacked > 100


def test_a_huge_header_is_not_read_into_memory(tmp_path):
    header = tarfile.TarInfo("x")
    header.type, header.size = tarfile.XHDTYPE, 1 << 32
    with pytest.raises(dsec.InvalidArgument, match="a header has"):
        _archive.unpack(io.BytesIO(header.tobuf() + bytes(1024)), tmp_path)
