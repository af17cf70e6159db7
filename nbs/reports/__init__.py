"""The report notebooks, shipped with the package and run by papermill."""
