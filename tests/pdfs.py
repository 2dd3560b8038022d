"""Small PDFs."""

from io import BytesIO

from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, NameObject, StreamObject


def pdf_of(*pages, **encryption):
    """In Helvetica's standard encoding, where the bytes 0xAE and 0xAF are the ligatures fi and fl."""

    def named(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer, file = PdfWriter(), BytesIO()
    for text in pages:
        page, stream = writer.add_blank_page(200, 200), StreamObject()
        font = named(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
        page[NameObject("/Resources")] = named(Font=named(F=font))
        stream.set_data(f"BT /F 12 Tf 14 TL ({text}) Tj ET".replace("\n", ") Tj T* (").encode("latin-1"))
        page.replace_contents(stream)
    if encryption:
        writer.encrypt(**encryption)
    writer.write(file)
    return file.getvalue()
