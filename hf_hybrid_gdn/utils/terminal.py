"""Names and messages from users' files are shown, and never obeyed, by a terminal."""


def printable(text: str) -> str:
    """Control characters, other than line ends and tabs, as Python writes them."""
    return "".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1] for each in text)
