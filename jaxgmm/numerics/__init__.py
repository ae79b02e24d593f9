"""Random draws and small linear algebra."""
