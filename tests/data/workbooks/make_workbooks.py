"""Writes one small log as xlsx, xls and ods. It needs openpyxl, xlwt and odfpy."""

from datetime import datetime
from pathlib import Path

import pandas
import xlwt

ROWS = [
    [],
    [None, "Kiln 4"],
    [],
    [None, "time", "unit", None, "temp", "count", "on", "state", "spelled"],
    [None, datetime(2024, 1, 31, 12), "007", None, 1.234, 3.0, True, "[1. 2.]", "1,5"],
    [],
    [None, datetime(2024, 2, 1), "b", None, 2.345, 4.0, False, "[3. 4.]", "1.000"],
    [None, "Total", None, None, 3.579, 7.0],
]

if __name__ == "__main__":
    here = Path(__file__).parent
    for name in ("log.xlsx", "log.ods"):
        with pandas.ExcelWriter(str(here / name)) as writer:
            pandas.DataFrame([["Read on a Monday"]]).to_excel(writer, sheet_name="notes", header=False, index=False)
            pandas.DataFrame(map(dict, map(enumerate, ROWS)), dtype=object).to_excel(
                writer, sheet_name="log", header=False, index=False
            )
    book, dated = xlwt.Workbook(), xlwt.easyxf(num_format_str="yyyy-mm-dd hh:mm")
    sheet = book.add_sheet("log")
    for line, row in enumerate(ROWS):
        for place, cell in enumerate(row):
            sheet.write(line, place, cell, *[dated] * isinstance(cell, datetime))
    book.save(here / "log.xls")
