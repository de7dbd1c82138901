"""Undo, or refuse by its cell, what a spreadsheet does to a value: errors, decimal commas, rounding and dates."""

import re
from collections.abc import Iterable

from rolltap.core.errors import RolltapError

_ERROR_NAMES = (
    "DIV/0 NAME NULL NUM REF VALUE SPILL CALC FIELD BLOCKED BUSY CONNECT UNKNOWN ERROR "  # Excel and Google Sheets
    "WERT BEZUG ZAHL VALEUR NOM NOMBRE VALOR NOME VALORE RIF NÚM WAARDE NAAM VERW GETAL DEEL/0 "  # in other languages
    "ДЕЛ/0 ЗНАЧ ССЫЛКА ИМЯ ЧИСЛО"
)
_ERROR = re.compile(rf"#[¡¿]?(?:{_ERROR_NAMES.replace(' ', '|')})[!?]|#(?:N/[ABD]|NV|\u041d/Д)|Err:5\d\d|#{{20,}}")
_ROUNDED = re.compile(r"-?\d[.,]\d{5}E\+(?:1[1-9]|[2-9]\d)")  # how Excel shows, and saves, 12 digits or more
_MONTHS = "Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|Mrz|Mai|Okt|Dez"
_MADE_A_DATE = re.compile(rf"\d\d?(?:-|\. )(?:{_MONTHS})|(?:{_MONTHS})-\d\d")  # what becomes of 1/2 or 3-4

_NUMBER = re.compile(
    r"(?P<before>[-+\u2212]?(?:[$€£]\s?)?-?)(?P<digits>\d(?:[\d.,]|\s(?=\d{3}))*)(?P<after>[eE][-+]?\d+|\s?[%€$£]|)"
)
_WITH_COMMA = re.compile(r"(?:\d+|[1-9]\d{0,2}(?:[.\s]\d{3})+)(?:,\d+)?")
_WITH_POINT = re.compile(r"(?:\d+|[1-9]\d{0,2}(?:[,\s]\d{3})+)(?:\.\d+)?")
_MILLIONS = re.compile(r"-?[1-9]\d{0,2}(?:\.\d{3}){2}")
_PAIR = re.compile(r"-?\d+,(?:0|[1-9]\d*)")  # a decimal, or two whole numbers
_LIST = re.compile(r"-?\d+(?:,-?\d+){2,}|-?\d+(?:, -?\d+)+|-?\d+,-\d+")


def refuse_error(cell: str, place: str) -> None:
    if _ERROR.fullmatch(cell.strip()):
        raise RolltapError(
            f"{place}: {cell[:40]!r} is a spreadsheet's error. Mend the cell. If this text is meant, use JSON Lines."
        )


def refuse_lost_answer(cell: str, place: str) -> None:
    """Refuse an expected answer that a spreadsheet seems to have changed beyond repair."""
    if _ROUNDED.fullmatch(cell.strip()):
        raise RolltapError(
            f"{place}: {cell!r} looks rounded by a spreadsheet. Format the column as text and enter all its digits, "
            "or write a small e if it is exact."
        )
    if _MADE_A_DATE.fullmatch(cell.strip()):
        raise RolltapError(
            f"{place}: {cell!r} looks like a fraction that a spreadsheet took for a date. Format the column as text "
            "and enter it again, or set the row's `match` to exact."
        )


class NumberColumn:
    """Rewrites a column's numbers with a decimal point. Its other cells and the separator show how to read each.

    Spreadsheets separate cells with semicolons in the countries that write a decimal comma.
    """

    def __init__(self, cells: Iterable[str], separator: str) -> None:
        self._semicolons = separator == ";"
        texts = [cell.strip() for cell in cells]
        marks = {text: _decimal_marks(text) for text in texts}
        self._has_lists = any(_LIST.fullmatch(text) and not marks[text] for text in texts)
        self._has_points = "." in marks.values()
        self._has_commas = any(marks[text] == "," and not self._may_be_list(text) for text in texts)

    def read(self, cell: str, place: str) -> str:
        """Give a cell with any decimal comma as a point. Raises if the file leaves its meaning open."""
        text = cell.strip()
        marks = _decimal_marks(text)
        if marks == ",":
            if self._has_commas or not self._may_be_list(text):
                return _with_point(text)
            raise RolltapError(
                f"{place}: {text!r} can be read in two ways. Write {_with_point(text)} for a number, "
                f"or {text.replace(',', ', ')} for a list."
            )
        follows_commas = self._has_commas and not self._has_points
        if follows_commas and (marks == ",." or _MILLIONS.fullmatch(text)):
            return _with_point(text)
        if marks != ",.":
            return cell
        if not self._has_commas and (self._has_points or not self._semicolons):
            return cell
        whole, fraction = re.split("[.,]", text)
        raise RolltapError(
            f"{place}: {text!r} can be read in two ways. Write {whole}{fraction} for thousands, "
            "or give the decimal a fourth place."
        )

    def _may_be_list(self, text: str) -> bool:
        return bool(_PAIR.fullmatch(text)) and (self._has_lists or not self._semicolons)


def _decimal_marks(text: str) -> str:
    """Give the decimal marks under which a text is a number: both for 1,500, and none for 15 or for words."""
    number = _NUMBER.fullmatch(text)
    if not number or not re.search("[.,]", text):
        return ""
    digits = number["digits"]
    if "," not in digits and digits.count(".") > 1:
        return ""  # a version or an address, as often as thousands
    return "".join(mark for mark, form in ((",", _WITH_COMMA), (".", _WITH_POINT)) if form.fullmatch(digits))


def _with_point(text: str) -> str:
    def rewrite(number: re.Match[str]) -> str:
        digits = re.sub(r"[.\s]", "", number["digits"]).replace(",", ".")
        return number["before"] + digits + number["after"]

    return _NUMBER.sub(rewrite, text)
