"""Tables of trades, quotes, bars and level-2 changes: CSV, Parquet, Arrow and REST replies."""

from warptape.connectors.files.tables.delimited import CsvTable
from warptape.connectors.files.tables.reader import TableReader
from warptape.connectors.files.tables.rest import rest_table
from warptape.connectors.files.tables.table import MemoryTable, ParquetTable

__all__ = ["CsvTable", "MemoryTable", "ParquetTable", "TableReader", "rest_table"]
