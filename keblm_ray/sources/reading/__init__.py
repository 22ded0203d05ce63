"""These modules turn paths into files, and bytes into lines, rows and elements, of any format."""
