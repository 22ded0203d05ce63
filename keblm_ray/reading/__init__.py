"""From paths to files, and from their bytes to lines, rows and elements, whatever they mean."""
