import pytest

from avdetect.faces import model_files
from avdetect.faces.model_files import DIRECTORY_VARIABLE, MESH, get_model_path
from avdetect.utils.errors import AvdetectError


@pytest.mark.parametrize("source", ["package", "variable"])
def test_missing_or_corrupt_network_is_rejected(source, tmp_path, monkeypatch):
    content = get_model_path(MESH).read_bytes()
    if source == "package":
        monkeypatch.delenv(DIRECTORY_VARIABLE, raising=False)
        monkeypatch.setattr(model_files, "PACKAGE_DIRECTORY", tmp_path)
        message = "the face network .* {}.*; reinstall avdetect"
    else:
        monkeypatch.setenv(DIRECTORY_VARIABLE, str(tmp_path))
        message = DIRECTORY_VARIABLE + " is set, but .* {}"
    with pytest.raises(AvdetectError, match=message.format("does not exist")):
        get_model_path(MESH)
    path = tmp_path / MESH
    path.parent.mkdir()
    path.write_bytes(content[:-1])
    with pytest.raises(AvdetectError, match=message.format("does not have the SHA-256")):
        get_model_path(MESH)
    path.write_bytes(content)
    assert get_model_path(MESH) == path
