import openpyxl


def saved_workbook(folder, merged=(), **sheets):
    """Save sheets of rows. A cell given as (value, format) has that number format."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name.startswith("hidden") else "visible"
        for row, cells in enumerate(rows, 1):
            for column, given in enumerate(cells, 1):
                value, form = given if isinstance(given, tuple) else (given, None)
                cell = sheet.cell(row, column, value)
                cell.number_format = form or cell.number_format
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(folder / "book.xlsx")
    return folder / "book.xlsx"
