"""The text example reads the same words however an editor saved them, or says why it cannot."""

import runpy
import unicodedata

import pytest
from support import ROOT

read = runpy.run_path(ROOT / "examples" / "sparse_text.py")["read"]
TEXT = "\n%\n".join(f"Le Café {k}\nest fermé" for k in range(6)) + "\n"
FORMS = {
    "plain": TEXT,
    "byte-order mark": "\ufeff%\n" + TEXT,
    "decomposed accents": unicodedata.normalize("NFD", TEXT),
    "trailing spaces": TEXT.replace("\n", " \t\n"),
    "Windows": TEXT.replace("\n", "\r\n"),
    "one on each line": TEXT.replace("\nest", " est").replace("%\n", ""),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_words_are_the_same(form, tmp_path):
    (tmp_path / "text").write_bytes(FORMS[form].encode())
    assert read(tmp_path / "text") == [{"le", "café", str(k), "est", "fermé"} for k in range(6)]


@pytest.mark.parametrize(
    "data", [TEXT.encode("utf-16"), TEXT.encode("cp1252"), "a\n".encode("utf-16-le") * 6]
)
def test_another_encoding_is_refused(data, tmp_path):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit, match="save it as UTF-8"):
        read(tmp_path / "text")
