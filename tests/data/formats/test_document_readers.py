import pytest
from pdfs import pdf_of

from regraft.core.errors import DataError
from regraft.data.formats.document_readers import read_html, read_pdf, read_text
from regraft.data.formats.typesetting import mend_broken_words, ordinary_spelling
from regraft.data.settings import FileSettings

TEXT = "The owl\u2019s café in Zürich costs €5, très naïve."


def text_of(reader, content, **settings):
    return "\f".join(page.text for page in reader(content, FileSettings(**settings)))


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_each_file_of_a_folder_may_have_its_own_encoding(saved_as):
    assert text_of(read_text, TEXT.encode(saved_as), encoding="windows-1252") == TEXT
    if saved_as != "cp1252":
        assert text_of(read_text, TEXT.encode(saved_as)) == TEXT and text_of(read_text, "".encode(saved_as)) == ""


@pytest.mark.parametrize("encoding", ["utf-16-le", "iso2022_jp", "shift_jis", "koi8-r", "mac_cyrillic"])
def test_a_named_encoding_is_used(encoding):
    assert text_of(read_text, "Сова спит".encode(encoding), encoding=encoding) == "Сова спит"


@pytest.mark.parametrize(
    ("head", "saved_as"),
    [("<meta charset=iso-8859-1>", "cp1252"), ("", "cp1252"), ("", "utf-8"), ("<meta charset=utf-8>", "utf-16")],
)
def test_a_page_is_decoded_as_by_a_browser(head, saved_as):
    assert text_of(read_html, f"{head}<p>{TEXT}".encode(saved_as), encoding="koi8-r") == TEXT


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("<p hidden>Loading<p>Owls", "Owls"),
        ("<ul><li style='DISPLAY : none'>Template<li>Owls</ul>", "- Owls"),
        ("<nav hidden><i hidden style=display:none>no</i></nav>Ow<b style='visibility: hidden'>no</b>ls", "Owls"),
        ("<body style='display:none'><form><p hidden=until-found>Owls</form><footer>End", "Owls\n\nEnd"),
        ("10<sup>-<i>6</i></sup> on the 1<sup>st</sup> x<sup></sup>", "10^-6 on the 1st x"),
        ("reim&shy;<a href='/x'>burse</a><em>ment</em> a_b*c &lt;b&gt;", "reimbursement a_b*c <b>"),
        ("<?xml version='1.0'?><html><head><title/><script src='a.js'/></head><body>Owls</body></html>", "Owls"),
        ("<font>a " * 2000, "a " * 1999 + "a"),
    ],
    ids=lambda value: value[:20],
)
def test_a_page_gives_what_a_browser_shows(html, expected):
    assert text_of(read_html, html.encode()) == expected


def test_a_page_that_cannot_be_converted_whole_is_refused():
    with pytest.raises(DataError, match="cannot be read"):
        text_of(read_html, b"<div>a " * 2000)


def test_a_pdfs_words_have_their_ordinary_spelling():
    content = pdf_of("The certi\xaecate for main-\ntenance", "of the over\xafow")
    assert text_of(read_pdf, content) == "The certificate for maintenance\fof the overflow"
    assert ordinary_spelling("soft\xad\nware e\u2011mail \u2f08 m² ½") == "software e-mail 人 m² ½"


@pytest.mark.parametrize(
    ("broken", "elsewhere", "expected"),
    [
        ("Main-\ntenance", "", "Maintenance"),
        ("MAIN-\nTENANCE", "", "MAINTENANCE"),
        ("co-\noperate", "Co-operate", "co-operate"),
        ("data-\nbase", "data base database", "database"),
        ("long-\nterm", "a long way, a term", "long-term"),
        ("state-of-\nthe-art", "", "state-of-the-art"),
        ("high-reso-\nlution", "resolution", "high-resolution"),
        ("Anglo-\nSaxon DNA-\nbinding 10-\n12 e-\nmail", "", "Anglo-Saxon DNA-binding 10-12 e-mail"),
        ("built-\nin hand-\nmade", "built-in", "built-in hand-made"),
        ("a dash -\nand a list\n- item", "", "a dash -\nand a list\n- item"),
    ],
)
def test_a_broken_word_is_joined_and_a_compound_keeps_its_hyphen(broken, elsewhere, expected):
    assert mend_broken_words([broken, elsewhere]) == [expected, elsewhere]


@pytest.mark.parametrize("algorithm", ["AES-128", "AES-256"])
def test_an_encrypted_pdf_is_read_unless_it_needs_a_password(algorithm):
    assert text_of(read_pdf, pdf_of("Owls", user_password="", owner_password="x", algorithm=algorithm)) == "Owls"
    with pytest.raises(DataError, match="needs a password"):
        text_of(read_pdf, pdf_of("Owls", user_password="x", algorithm=algorithm))
