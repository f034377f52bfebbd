"""What a notebook or a terminal is shown of users' text stays text."""

from xml.etree import ElementTree

from sio.support.display import as_html
from sio.support.progress import printable


def test_every_part_of_a_result_is_escaped():
    markup = "<script>&amp;"
    rows = [{markup: markup}, {"share": 0.5}]
    html = as_html(markup, markup, rows, [], texts=[markup], warnings=[markup])
    root = ElementTree.fromstring(html)
    assert root.find(".//script") is None
    assert "".join(root.itertext()).count(markup) == 6
    assert [cell.text for cell in root.iter("td")] == [markup, None, None, "0.500"]


def test_control_characters_are_spelled_out():
    assert printable("\x1b[2J\t\x9b\né") == "\\x1b[2J\\t\\x9b\né"
