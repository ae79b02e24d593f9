"""Reading tables, their units and resolution, and blocks of rows."""
