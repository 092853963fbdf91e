"""Fails unless the second XML file has every element and attribute of the first, in the same places."""

import sys
from xml.etree import ElementTree


def includes(old, new):
    has_children = all(any(includes(child, other) for other in new) for child in old)
    return old.tag == new.tag and old.attrib.items() <= new.attrib.items() and has_children


if not includes(*(ElementTree.parse(name).getroot() for name in sys.argv[1:])):
    sys.exit(f"{sys.argv[2]} has lost something of {sys.argv[1]}")
