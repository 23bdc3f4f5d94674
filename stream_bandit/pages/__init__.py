"""The parts that HTML reports are made of: the page, tables and charts. They know nothing of what is reported."""
