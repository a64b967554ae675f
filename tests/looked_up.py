"""Finds planted look-ups in decoded text."""

import re

from hf_hybrid_gdn.data.lookups import FORMS


def looked_up(row):
    """The records that stand twice in a row, the second time at least a tenth of it later."""
    shapes = [re.sub(r"\\{\w+\\}", r"[a-z0-9 ]{3,9}", re.escape(form.strip())) for form in FORMS]
    found = {record for shape in shapes for record in re.findall(shape, row)}
    return [record for record in found if row.rfind(record) - row.find(record) > len(row) / 10]
