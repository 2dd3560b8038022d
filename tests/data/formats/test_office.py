from zipfile import ZIP_DEFLATED, ZipFile

import docx
import pptx
import pytest
from docx.enum.style import WD_STYLE_TYPE
from docx.opc.constants import CONTENT_TYPE, RELATIONSHIP_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml

from regraft.core.errors import DataError
from regraft.data.formats import document_readers
from regraft.data.formats.office import NAMESPACES
from regraft.data.settings import ReadingSettings
from regraft.retrieval.corpus import read_corpus

XMLNS = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in NAMESPACES.items())


def read(name):
    return dict(read_corpus(name, ReadingSettings()))


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


BOX = f"<w:txbxContent><w:p>{run('In a box')}</w:p></w:txbxContent>"
TWO_BOXES = f"<mc:Choice><w:drawing>{BOX}</w:drawing></mc:Choice><mc:Fallback><w:pict>{BOX}</w:pict></mc:Fallback>"
RAISED = '<w:vertAlign w:val="superscript"/>'


@pytest.mark.parametrize(
    ("xml", "expected"),
    [
        (f"{run('Pay ')}<w:del><w:r><w:delText>5</w:delText><w:tab/></w:r></w:del><w:ins>{run('7')}</w:ins>", "Pay 7"),
        (f"<w:moveFrom>{run('here')}</w:moveFrom><w:moveTo>{run('there')}</w:moveTo>", "there"),
        (run("no", "<w:vanish/>") + run("yes", '<w:vanish w:val="0"/>') + run("no", '<w:rStyle w:val="Key"/>'), "yes"),
        (
            f"{run('be')}<w:r><mc:AlternateContent>{TWO_BOXES}</mc:AlternateContent></w:r>{run('side')}",
            "beside\n\nIn a box",
        ),
        (run("10") + run("-", RAISED) + run("6", RAISED) + run(" 1") + run("st", RAISED), "10^-6 1st"),
        (
            f"{run('e')}<w:r><w:noBreakHyphen/><w:t>ma</w:t><w:softHyphen/><w:t>il</w:t><w:br/></w:r>{run('b')}",
            "e-mail\nb",
        ),
        (f"<w:r><w:instrText>REF x</w:instrText></w:r><w:fldSimple>{run('Table 1')}</w:fldSimple>", "Table 1"),
        (f"<w:sdt><w:sdtContent><w:hyperlink>{run('A link')}</w:hyperlink></w:sdtContent></w:sdt>", "A link"),
    ],
    ids=lambda value: value[-12:],
)
def test_a_paragraph_reads_as_word_shows_it_with_its_changes_accepted(xml, expected):
    document = docx.Document()
    document.styles.add_style("Key", WD_STYLE_TYPE.CHARACTER).font.hidden = True
    document.element.body.insert(0, parse_xml(f"<w:p {XMLNS}>{xml}</w:p>"))
    document.save("a.docx")
    assert read("a.docx") == {"a.docx#1": expected}


def test_a_word_file_gives_its_headings_tables_notes_and_each_header_once():
    document = docx.Document()
    document.add_heading("Owls", 2)
    table = document.add_table(2, 2)
    table.cell(0, 0).merge(table.cell(0, 1)).text = "Prey"
    table.cell(1, 0).text = "Mice"
    table.cell(1, 1).add_table(1, 1).cell(0, 0).text = "12"
    document.add_section()
    for section in document.sections:
        section.header.is_linked_to_previous = False
        section.header.paragraphs[0].text, section.footer.paragraphs[0].text = "Top", "Bottom"
    notes = f"<w:footnotes {XMLNS}><w:footnote><w:p>{run('A note')}</w:p></w:footnote></w:footnotes>".encode()
    part = Part(PackURI("/word/footnotes.xml"), CONTENT_TYPE.WML_FOOTNOTES, notes, document.part.package)
    document.part.relate_to(part, RELATIONSHIP_TYPE.FOOTNOTES)
    document.save("a.docx")
    assert read("a.docx") == {"a.docx#1": "Top\n\n## Owls\n\nPrey\nMice | 12\n\nA note\n\nBottom"}


def test_each_slide_is_a_page_with_its_groups_tables_and_notes():
    deck, place = pptx.Presentation(), (0, 0, 99, 99)
    first, hidden, _, last = (deck.slides.add_slide(deck.slide_layouts[1]) for _ in range(4))
    first.shapes.title.text, first.placeholders[1].text = "Owls", "They\vsleep\nby day"
    first.shapes.add_group_shape().shapes.add_group_shape().shapes.add_textbox(*place).text = "Grouped"
    first.notes_slide.notes_text_frame.text = "Speak slowly"
    hidden.shapes.title.text = "No"
    hidden.element.set("show", "0")
    last.shapes.title.text = "No"
    last.shapes.title.element.nvSpPr.cNvPr.set("hidden", "1")
    for cell, text in zip(last.shapes.add_table(2, 2, *place).table.iter_cells(), "abcd", strict=True):
        cell.text = text
    deck.save("a.pptx")
    assert read("a.pptx") == {
        "a.pptx#p1.1": "Owls\n\nThey\nsleep\n\nby day\n\nGrouped\n\nSpeak slowly",
        "a.pptx#p4.1": "a | b\nc | d",
    }


@pytest.mark.parametrize("name", ["a.docx", "a.pptx"])
def test_a_file_that_unpacks_to_over_the_limit_is_refused_before_it_is_opened(monkeypatch, name):
    monkeypatch.setattr(document_readers, "MAX_DOCUMENT_BYTES", 1 << 20)
    with ZipFile(name, "w", ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", b" " * (2 << 20))
    with pytest.raises(DataError, match="unpacks to, over the limit of 1 MB"):
        read(name)
