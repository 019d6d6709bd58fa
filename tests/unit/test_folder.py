import pytest

from coldrank.bundle.folder import Folder, Format, writing
from coldrank.errors import StoreError


def notes(version):
    return Format("notebook", version, "a pen")


def write(path, version=1, text="first"):
    with writing(path, notes(version)) as draft:
        draft.file("page.txt").write_text(text)
    return path


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_earlier_format_opens_and_says_which_it_is(tmp_path, version):
    assert Folder(write(tmp_path / "f", version), notes(3)).version == version


def test_a_newer_format_is_refused_with_advice_to_upgrade(tmp_path):
    with pytest.raises(StoreError, match=r"format 4, .* up to 3; upgrade coldrank"):
        Folder(write(tmp_path / "f", 4), notes(3))


@pytest.mark.parametrize("version", [0, "1", None])
def test_a_format_that_never_existed_is_damage(tmp_path, version):
    with pytest.raises(StoreError, match="damaged"):
        Folder(write(tmp_path / "f", version), notes(3))
